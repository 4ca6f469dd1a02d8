"""Paths to files; files to text, table rows or token ranges."""
