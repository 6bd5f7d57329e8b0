"""Compiled models, state dicts and precision."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

# The child under which torch.compile's wrapper holds the model, and so a part of each state dict key.
COMPILED_CHILD = "_orig_mod"


def uncompiled(model: nn.Module) -> nn.Module:
    return dict(model.named_children()).get(COMPILED_CHILD, model)


def is_compiled(model: nn.Module) -> bool:
    """Whether any part runs as a graph, which a change to its layers would miss or have built anew."""
    return any(
        isinstance(part, torch.jit.ScriptModule) or uncompiled(part) is not part or part._compiled_call_impl
        for part in model.modules()
    )


@contextmanager
def without_tf32() -> Iterator[None]:
    settings: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    before = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "ieee"
        yield
    finally:
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision


def layer_versions(state: Mapping[str, Any]) -> dict[str, Any]:
    """Where a state dict keeps the version that each layer was saved with."""
    return getattr(state, "__dict__", {}).setdefault("_metadata", {})
