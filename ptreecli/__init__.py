"""Inspect, check, merge and convert model checkpoints."""

__version__ = "0.1.0"
