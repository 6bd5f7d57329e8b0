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

from ray_torchsource._core.torch_compat import COMPILED_CHILD, layer_versions, uncompiled
from ray_torchsource._ray.checkpoint import unpickling
from ray_torchsource._ray.checkpoint.files import File, MemoryFile
from ray_torchsource._ray.checkpoint.layout import Contents

ModelOrFactory = nn.Module | Callable[[], nn.Module]

_STATE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model")


def pack_model(model: ModelOrFactory) -> Contents:
    if not callable(model):
        hint = " For a state dict, call from_state_dict()." if isinstance(model, Mapping) else ""
        raise TypeError(
            f"from_model() takes a torch.nn.Module or a function that returns one, "
            f"but got {type(model).__name__}.{hint}"
        )
    kind, value = ("module", _unwrapped(model)) if isinstance(model, nn.Module) else ("factory", model)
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
        try:
            return _built(_load(contents.model, weights_only=False))
        except (ImportError, AttributeError) as error:
            error.add_note("The checkpoint's model refers to code that must be importable here.")
            raise
    name, file = ("The state dict", contents.model) if contents.model else _only_state_file(contents.others)
    if model is None:
        raise ValueError(
            "The checkpoint holds only weights. Pass model=, a torch.nn.Module to load them into, "
            "or a function that returns one."
        )
    state, module = _load_state(name, file), _built(model)
    target = _unwrapped(module)
    try:
        target.load_state_dict(_renamed(state, target))
    except RuntimeError as error:
        raise ValueError(f"The checkpoint's weights do not fit the model that was passed. {error}") from error
    return module


def _load(file: File, *, weights_only: bool) -> Any:
    reader = pa.BufferReader(pa.py_buffer(file.read()))
    return torch.load(reader, "cpu", None if weights_only else unpickling, weights_only=weights_only)


def _load_state(name: str, file: File) -> Mapping[str, Any]:
    file = MemoryFile(file.read())
    try:
        state = _load(file, weights_only=True)
    except Exception as error:  # What torch raises for a broken file depends on where it is broken.
        raise ValueError(
            f"{name} is damaged, or holds more than tensors and plain values ({type(error).__name__}). "
            "Pickled code is never run here: save model.state_dict() with torch.save."
        ) from error
    if not isinstance(state, Mapping):
        raise ValueError(f"{name} holds a {type(state).__name__}. Save model.state_dict() instead.")
    # Training loops often keep the weights beside the optimizer's state and the epoch.
    return next((state[key] for key in _STATE_KEYS if isinstance(state.get(key), Mapping)), state)


def _only_state_file(files: Mapping[str, File]) -> tuple[str, File]:
    names = [name for name in files if name.lower().endswith(_STATE_SUFFIXES)] or list(files)
    names = [name for name in names if name.lower().rpartition(".")[0] == "model"] or names
    if len(names) != 1:
        raise ValueError(
            f"The checkpoint must hold one state dict file, or one named model.pt, but holds {names[:10]}. "
            "Load the right one with torch.load, and call TorchCheckpoint.from_state_dict()."
        )
    return names[0], files[names[0]]


def _built(model: Any) -> nn.Module:
    built = model() if callable(model) and not isinstance(model, nn.Module) else model
    if not isinstance(built, nn.Module):
        raise TypeError(
            "A model must be a torch.nn.Module or a function that returns one, "
            f"but got {type(built).__name__}."
        )
    return built


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    return model if uncompiled(model) is model else _unwrapped(uncompiled(model))


def _renamed(state: Mapping[str, Any], target: nn.Module) -> Mapping[str, Any]:
    """`state` under the names that `target` uses, whichever of the two was compiled or under DDP."""

    def parts(name: str) -> tuple[str, ...]:
        return tuple(part for part in str(name).split(".") if part not in (COMPILED_CHILD, ""))

    wanted = {parts(name): name for name in target.state_dict()}
    saved = [parts(name) for name in state]
    # A model may have a child of its own named `module`, so a prefix goes only if that fits better.
    depths = [depth for depth in range(3) if all(name[:depth] == ("module",) * depth for name in saved)]
    depth = max(depths, key=lambda depth: sum(name[depth:] in wanted for name in saved))
    renamed: Any = OrderedDict(
        (wanted.get(parts(name)[depth:], name), value) for name, value in state.items()
    )
    versions = {parts(name)[depth:]: value for name, value in layer_versions(state).items()}
    layer_versions(renamed).update({n: versions.get(parts(n), {}) for n, _ in target.named_modules()})
    return renamed
