"""PyTorch files and distributed checkpoints, read without PyTorch."""
