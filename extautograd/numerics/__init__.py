"""Numerical methods on NumPy arrays. Nothing here imports torch."""
