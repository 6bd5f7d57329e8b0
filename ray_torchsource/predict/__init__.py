"""Scoring data with a model: one batch in this process, or a whole dataset on Ray actors.

Names load on first use, so that a scoring actor can choose when to import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray_torchsource.predict._batch_predictor import BatchPredictor
    from ray_torchsource.predict._predictor import Predictor
    from ray_torchsource.predict._torch_predictor import TorchPredictor

_HOMES = {
    "BatchPredictor": "_batch_predictor",
    "Predictor": "_predictor",
    "TorchPredictor": "_torch_predictor",
}

__all__ = ["BatchPredictor", "Predictor", "TorchPredictor"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
