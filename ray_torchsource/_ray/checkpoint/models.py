"""Models, factories and state dicts, to bytes and back."""

import io
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa
import torch
from ray import cloudpickle
from torch import nn

from ray_torchsource._ray.checkpoint import unpickling
from ray_torchsource._ray.checkpoint.files import File, MemoryFile
from ray_torchsource._ray.checkpoint.layout import Contents
from ray_torchsource._scoring.weights import built_model, read_state, unwrapped, with_weights

ModelOrFactory = nn.Module | Callable[[], nn.Module]

_STATE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def pack_model(model: ModelOrFactory) -> Contents:
    if not callable(model):
        hint = " For a state dict, call from_state_dict()." if isinstance(model, Mapping) else ""
        raise TypeError(
            f"from_model() takes a torch.nn.Module or a function that returns one, "
            f"but got {type(model).__name__}.{hint}"
        )
    kind, value = ("module", unwrapped(model)) if isinstance(model, nn.Module) else ("factory", model)
    buffer = io.BytesIO()
    try:
        # cloudpickle also carries a class that a script or a notebook defined.
        torch.save(value, buffer, pickle_module=cloudpickle, pickle_protocol=4)
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise TypeError(
            f"The {type(value).__name__} cannot be pickled ({error}). Pass a function that builds the "
            "model, or call from_state_dict()."
        ) from error
    return Contents(kind, MemoryFile.of(buffer.getbuffer()))


def pack_state_dict(state: Mapping[str, Any]) -> Contents:
    if not isinstance(state, Mapping):
        raise TypeError(f"from_state_dict() takes model.state_dict(), but got {type(state).__name__}.")
    buffer = io.BytesIO()
    torch.save(state if isinstance(state, OrderedDict) else dict(state), buffer)
    buffer.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
        raise TypeError(
            f"The state dict holds objects that only a pickle can restore ({', '.join(sorted(unsafe))}). "
            "Keep to tensors and plain Python values, or call from_model()."
        )
    return Contents("state_dict", MemoryFile.of(buffer.getbuffer()))


def unpack_model(contents: Contents, model: ModelOrFactory | None) -> nn.Module:
    """The checkpoint's model on the CPU, or `model` with the checkpoint's weights."""
    if contents.model is not None and contents.kind != "state_dict":
        if model is not None:
            warnings.warn("The checkpoint holds a whole model, so model= is ignored.", stacklevel=3)
        reader = pa.BufferReader(pa.py_buffer(contents.model.read()))
        try:
            return built_model(torch.load(reader, "cpu", unpickling, weights_only=False))
        except (ImportError, AttributeError) as error:
            error.add_note("The checkpoint's model refers to code that must be importable here.")
            raise
    name, file = ("The state dict", contents.model) if contents.model else _only_state_file(contents.others)
    if model is None:
        raise ValueError(
            "The checkpoint holds only weights. Pass model=, a torch.nn.Module to load them into, "
            "or a function that returns one."
        )
    return with_weights(model, read_state(name, file.read()))


def _only_state_file(files: Mapping[str, File]) -> tuple[str, File]:
    names = [name for name in files if name.lower().endswith(_STATE_SUFFIXES)] or list(files)
    names = [name for name in names if name.lower().rpartition(".")[0] == "model"] or names
    if len(names) != 1:
        raise ValueError(
            f"The checkpoint must hold one state dict file, or one named model.pt, but holds {names[:10]}. "
            "Load the right one with torch.load, and call TorchCheckpoint.from_state_dict()."
        )
    return names[0], files[names[0]]
