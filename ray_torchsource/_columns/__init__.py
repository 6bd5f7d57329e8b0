"""Samples to NumPy and plain Arrow, and back."""
