"""NumPy's npy files, and npz archives of them."""
