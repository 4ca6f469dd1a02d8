"""Us and the peers, in turn, on the same data. See docs/performance.md."""
