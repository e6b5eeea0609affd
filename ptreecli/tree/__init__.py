"""Paths, patterns, walks and merging. Nothing here does I/O."""
