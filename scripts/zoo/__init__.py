"""Tiny models of the architectures in transformers: for the architecture table, and the sweep."""
