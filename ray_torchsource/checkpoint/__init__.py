"""A model and its preprocessor, in memory or in a folder."""

from ray_torchsource.checkpoint.torch_checkpoint import TorchCheckpoint

__all__ = ["TorchCheckpoint"]
