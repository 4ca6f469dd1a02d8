"""The cache folder: entries by content key, small notes, and local copies of remote shards."""
