"""Opening a checkpoint's pickles, whichever layout of this package they were written under.

`torch.load` takes this module as its `pickle_module`.
"""

import pickle
from importlib import import_module
from types import ModuleType
from typing import Any

_PACKAGE = "ray_torchsource"


class Unpickler(pickle.Unpickler):
    """A pickle names each class and function by the module that defined it, and only public names last."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(f"{_PACKAGE}.") and name.partition(".")[0] in import_module(_PACKAGE).__all__:
            module = _PACKAGE
        found = super().find_class(module, name)
        return _import_if_present if name == "subimport" and "cloudpickle" in module else found


def _import_if_present(name: str) -> ModuleType:
    """With a function that uses `rts` and calls `.predict`, cloudpickle stores any submodule of that name."""
    try:
        return import_module(name)
    except ModuleNotFoundError:
        if not name.startswith(f"{_PACKAGE}."):
            raise
        return import_module(_PACKAGE)
