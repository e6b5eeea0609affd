"""The steps of a training run: their metrics, their history, and going back."""
