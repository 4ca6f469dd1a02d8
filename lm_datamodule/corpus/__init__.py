"""Token files as one stream, and the splits of that stream."""
