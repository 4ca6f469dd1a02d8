"""The cache folder: entries by content key, a memo of small facts, and local copies of remote shards."""
