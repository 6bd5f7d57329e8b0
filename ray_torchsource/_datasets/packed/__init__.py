"""`Packed`: `examples.py` reads examples, `plan.py` says which share a row, and `dataset.py` fills rows."""
