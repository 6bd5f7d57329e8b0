"""Ray Train, with a preprocessor and a configuration for each dataset."""
