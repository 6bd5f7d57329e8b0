from functools import partial

import pytest

from ray_torchsource._datasets.factory import Factory


def leading(size=3):
    import PIL.Image
    from torchvision import datasets

    from tests._jobs import data

    from .test_blend import pytest as relative

    return PIL.Image, datasets, data, relative, size


def after_a_step():
    import os

    os.environ["HF_DATASETS_OFFLINE"] = "1"
    import datasets

    return datasets


def missing():
    import no_such_package

    return no_such_package


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (leading, {"PIL.Image", "torchvision"}),
        (partial(leading, 5), {"PIL.Image", "torchvision"}),
        (after_a_step, set()),
        (missing, set()),
        (list, set()),
    ],
)
def test_only_the_installed_modules_that_open_a_factory_are_imported_ahead(function, expected):
    assert set(Factory(function).first_imports()) - {"os"} == expected
