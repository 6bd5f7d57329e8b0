"""Ray Train, with a preprocessor and a configuration for each dataset."""

from ray_torchsource.train.config import DatasetConfig
from ray_torchsource.train.trainer import TorchTrainer

__all__ = ["DatasetConfig", "TorchTrainer"]
