"""PyTorch datasets as Ray datasets."""

from ray_torchsource.source.datasource import TorchDatasource
from ray_torchsource.source.entry import from_torch

__all__ = ["TorchDatasource", "from_torch"]
