"""A model and its weights: building it, loading them, and their digest."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import safetensors.torch
import torch
import xxhash
from torch import nn

from ray_torchsource._core.torch_compat.models import COMPILED_CHILD, layer_versions, uncompiled
from ray_torchsource._core.tree import is_dense

_STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model")


def built_model(model: Any) -> nn.Module:
    built = model() if callable(model) and not isinstance(model, nn.Module) else model
    if not isinstance(built, nn.Module):
        raise TypeError(
            f"A model must be a torch.nn.Module or a function that returns one, but got "
            f"{type(built).__name__}."
        )
    return built


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    return model if uncompiled(model) is model else unwrapped(uncompiled(model))


def weights_digest(model: nn.Module) -> str:
    """Of the parameters and the stored buffers, whatever their names, devices and memory formats."""
    digest = xxhash.xxh3_128()
    for value in model.state_dict().values():
        if is_dense(value):
            flat = value.cpu().contiguous().reshape(-1)
            digest.update(f"{value.dtype}{tuple(value.shape)}".encode())
            digest.update(
                flat.view(torch.uint8).numpy().data if len(flat) > 1 else str(flat.tolist()).encode()
            )
    return digest.hexdigest()


def read_state(name: str, content: Any) -> Mapping[str, Any]:
    try:
        if name.lower().endswith(".safetensors"):
            return safetensors.torch.load(bytes(content))
        state = torch.load(pa.BufferReader(pa.py_buffer(content)), "cpu", weights_only=True)
    except Exception as error:  # What torch raises for a broken file depends on where it is broken.
        raise ValueError(
            f"{name} is damaged, or holds more than tensors and plain values ({type(error).__name__}). "
            "Pickled code is never run here: save model.state_dict() with torch.save."
        ) from error
    if not isinstance(state, Mapping):
        raise ValueError(f"{name} holds a {type(state).__name__}. Save model.state_dict() instead.")
    # Training loops often keep the weights beside the optimizer's state and the epoch.
    return next((state[key] for key in _STATE_KEYS if isinstance(state.get(key), Mapping)), state)


def with_weights(model: Any, state: Mapping[str, Any]) -> nn.Module:
    target = unwrapped(module := built_model(model))
    try:
        target.load_state_dict(_renamed(state, target))
    except RuntimeError as error:
        raise ValueError(f"The checkpoint's weights do not fit the model that was passed. {error}") from error
    return module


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
