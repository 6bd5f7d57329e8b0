"""Scoring data with a model: one batch in this process, or a whole dataset on Ray."""
