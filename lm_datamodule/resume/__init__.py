"""Where a run stands, the state that checkpoints keep of it, and the identity of its data."""
