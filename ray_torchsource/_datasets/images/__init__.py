"""`ImageFolder`: image files as tensors."""
