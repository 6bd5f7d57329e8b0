"""One reader of any dataset, for `from_torch`, the jobs and the loader."""
