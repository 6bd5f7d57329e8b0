"""Samples that hold an image which Pillow has opened, and has not decoded yet."""

from collections.abc import Sequence
from typing import Any

from ray_torchsource._columns.tensors import is_image_class
from ray_torchsource._core.tree import leaves
from ray_torchsource._reading.indexed import Failure, is_good


def with_images_loaded(sample: Any) -> tuple[Any, bool]:
    """Decodes a sample's images, which would else keep their files open and hide their damage.

    Returns the sample, or a `Failure` if an image is damaged, and whether it holds any image.
    """
    images = [leaf for leaf in leaves(sample) if is_image_class(type(leaf))]
    for image in images:
        try:
            image.load()
        except OSError as error:
            return Failure(error, in_conversion=True), True
    return sample, bool(images)


def all_with_images_loaded(samples: Sequence[Any]) -> list[Any]:
    """The samples of one batch, each as `with_images_loaded` gives it.

    They have the same fields, so the search ends at the first good sample that holds no image.
    """
    loaded = list(samples)
    for row, sample in enumerate(samples):
        if not is_good(sample):
            continue
        loaded[row], has_images = with_images_loaded(sample)
        if not has_images:
            break
    return loaded
