"""An adapter for each kind of model. No library is imported that the user has not.

To add a kind, write a subclass of `Adapter` in a file here, and list it in `ADAPTERS`.
"""

import os
from typing import Any

from torch import nn

from ray_torchsource._scoring.adapters.base import Adapter, Calling
from ray_torchsource._scoring.adapters.call import Call
from ray_torchsource._scoring.adapters.cross_encoder import ScorePairs
from ray_torchsource._scoring.adapters.exported import Exported
from ray_torchsource._scoring.adapters.function import Function
from ray_torchsource._scoring.adapters.lightning import PredictStep
from ray_torchsource._scoring.adapters.module import Forward
from ray_torchsource._scoring.adapters.onnx import OnnxSession
from ray_torchsource._scoring.adapters.pipeline import Pipeline
from ray_torchsource._scoring.adapters.sentence_transformer import Encode
from ray_torchsource._scoring.signatures import BOTH_FORMS, is_plain_factory, name_of, takes_no_argument

# The first that takes a model calls it.
ADAPTERS: list[type[Adapter]] = [
    Call,
    Encode,
    ScorePairs,
    PredictStep,
    Forward,
    Exported,
    Pipeline,
    OnnxSession,
    Function,
]

_KINDS = (
    "a torch.nn.Module, a transformers pipeline, an exported program, an ONNX Runtime session or a function"
)
_WITH_CALL = "For any other object, pass call=lambda model, batch: ... to say how it scores a batch."


def kind_of(model: Any, calling: Calling) -> type[Adapter] | None:
    """The adapter that takes this model. None for a function that builds one, and for anything else."""
    if not isinstance(model, nn.Module) and is_plain_factory(model):
        return None
    return _first_that_takes(model, calling)


def _first_that_takes(model: Any, calling: Calling) -> type[Adapter] | None:
    return next((kind for kind in ADAPTERS if kind.takes(model, calling)), None)


def check_model(model: Any, calling: Calling) -> None:
    """Refuses what is neither a model nor a function that builds one."""
    if model is None:
        raise TypeError("model is None. The order is predict(model, data, out).")
    if isinstance(model, str | os.PathLike) and calling.call is None:
        raise TypeError(_how_to_load(os.fspath(model)))
    if kind_of(model, calling) is not None or takes_no_argument(model):
        return
    if callable(model):
        raise TypeError(f"{name_of(model)} needs arguments that a job cannot give. {BOTH_FORMS}")
    raise TypeError(
        f"model must be a TorchCheckpoint, {_KINDS}, but got a {type(model).__name__}. The order is "
        f"predict(model, data, out). {_WITH_CALL}"
    )


def _how_to_load(name: str) -> str:
    return (
        f"model is the name {name!r}, but a job takes the model itself. Load it first, with one of:\n"
        f"  sentence_transformers.SentenceTransformer({name!r})\n"
        f"  transformers.pipeline(model={name!r})\n"
        f"  timm.create_model({name!r}, pretrained=True)\n"
        f"  onnxruntime.InferenceSession({name!r})\n"
        f"  ray_torchsource.TorchCheckpoint.from_uri({name!r})\n"
        "If that is the data, the order is predict(model, data, out)."
    )


def adapter_for(model: Any, calling: Calling) -> Adapter:
    """The adapter around a model, or around the one that a function builds."""
    if (kind := kind_of(model, calling)) is not None:
        return kind(model, calling)
    guess = f"{name_of(model)} needs no argument, so it was called to build the model"
    try:
        built = model()
    except (TypeError, AttributeError, IndexError) as error:  # What a missing batch leads to.
        error.add_note(f"{guess}. {BOTH_FORMS}")
        raise
    if built is None or (kind := _first_that_takes(built, calling)) is None:
        raise TypeError(
            f"{guess}. That must be {_KINDS}, but got {type(built).__name__}. {BOTH_FORMS}\n{_WITH_CALL}"
        )
    return kind(built, calling)
