"""Edits from trees to trees, as the steps of a recipe that can run forwards and backwards."""
