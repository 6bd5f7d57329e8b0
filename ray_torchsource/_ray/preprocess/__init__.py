"""Preprocessors that keep a batch size and resources of their own."""
