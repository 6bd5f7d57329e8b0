"""Preprocessors that keep a batch size and resources of their own."""

from ray_torchsource.preprocess.base import Preprocessor
from ray_torchsource.preprocess.chain import Chain
from ray_torchsource.preprocess.mapper import BatchMapper

__all__ = ["BatchMapper", "Chain", "Preprocessor"]

# A checkpoint pickles a user's subclass with the name of its base, which must outlive our file layout.
for _public in (BatchMapper, Chain, Preprocessor):
    _public.__module__ = "ray_torchsource"
