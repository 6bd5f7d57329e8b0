"""Every use of an internal of torch, Lightning, Hugging Face, WebDataset, NumPy or Python. Tests pin each."""
