"""Text to cached token files."""
