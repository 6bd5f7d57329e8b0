"""An adapter for each kind of model. No library is imported that the user has not.

To add a kind, write a subclass of `Adapter` in a file here, and list it in `ADAPTERS`.
"""

from typing import Any

from ray_torchsource._scoring.adapters.base import Adapter, Calling
from ray_torchsource._scoring.adapters.lightning import PredictStep
from ray_torchsource._scoring.adapters.module import Forward

ADAPTERS: list[type[Adapter]] = [PredictStep, Forward]  # The first that takes a model calls it.


def kind_of(model: Any, calling: Calling) -> type[Adapter] | None:
    """The adapter that takes this model. None for a function that builds one, and for anything else."""
    return next((kind for kind in ADAPTERS if kind.takes(model, calling)), None)


def adapter_for(model: Any, calling: Calling) -> Adapter:
    """The adapter around a model, or around the one that a function builds."""
    if kind_of(model, calling) is None and callable(model):
        model = model()
    if (kind := kind_of(model, calling)) is None:
        raise TypeError(
            "A model must be a torch.nn.Module or a function that returns one, but got "
            f"{type(model).__name__}."
        )
    return kind(model, calling)
