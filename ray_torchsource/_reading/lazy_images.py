"""Samples that hold an image which Pillow has opened, and has not decoded yet."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ray_torchsource._columns.tensors import is_image_class
from ray_torchsource._core.tree import children
from ray_torchsource._reading.samples import Failure

_NO_IMAGES = frozenset({torch.Tensor, np.ndarray, str, bytes, int, float, bool, type(None), Failure})


def with_images_loaded(sample: Any) -> Any:
    """Decodes a sample's images, which would else keep their files open and hide their damage.

    Returns the sample, or a `Failure` if an image is damaged.
    """
    kind = type(sample)
    # The usual samples are flat, and this tells them in a fraction of the time of a walk.
    if kind is tuple and _NO_IMAGES.issuperset(map(type, sample)):
        return sample
    if kind is dict and _NO_IMAGES.issuperset(map(type, sample.values())):
        return sample
    try:
        for image in _images_in(sample):
            image.load()
    except OSError as error:
        return Failure(error, in_conversion=True)
    return sample


def _images_in(value: Any) -> Iterator[Any]:
    kind = type(value)
    is_list_of_numbers = kind is list and value and type(value[0]) in (int, float)
    if kind in _NO_IMAGES or is_list_of_numbers:
        return
    if is_image_class(kind):
        yield value
    for _, child in children(value) or ():
        yield from _images_in(child)
