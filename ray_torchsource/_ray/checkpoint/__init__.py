"""A model and its preprocessor, in memory or in a folder."""
