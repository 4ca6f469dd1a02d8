"""Row numbers in, a block of tokens out."""
