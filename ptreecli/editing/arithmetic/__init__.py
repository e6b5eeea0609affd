"""Edits that compute with weights: the methods of merging, and their formulas."""
