"""One shard of any dataset, for the Ray side and the loader alike, and our own datasets."""
