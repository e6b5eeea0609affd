"""Orbax checkpoints, read and written without Orbax or JAX."""
