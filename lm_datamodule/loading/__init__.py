"""Rows to batches: rank slices, workers, batch formats and the saved state."""
