"""What every layer uses. Nothing here knows what a token or a batch is."""
