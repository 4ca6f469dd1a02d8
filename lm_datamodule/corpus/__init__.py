"""Token files as one run of tokens, and the splits of that run."""
