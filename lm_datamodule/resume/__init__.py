"""Where a run stands, the state that checkpoints keep of it, and the fingerprint of its data."""
