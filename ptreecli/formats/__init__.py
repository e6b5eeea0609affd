"""Lazy leaves, and a reader and a writer for each checkpoint format."""
