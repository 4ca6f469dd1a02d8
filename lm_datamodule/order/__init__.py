"""Positions in, row numbers out. Pure NumPy, and part of the stored format: checkpoints imply these orders."""
