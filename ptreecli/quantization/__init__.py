"""Quantised weights: one leaf, and the schemes by which its codes stand for values."""
