"""PyTorch datasets as Ray datasets."""
