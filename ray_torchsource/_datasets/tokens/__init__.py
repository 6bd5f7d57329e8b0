"""Token files, blended by weight into one map-style dataset."""
