"""Borrowing a user's model: in eval mode and on the job's device, until it is given back as it was.

Several jobs, each in its own thread, may borrow one model or share some of its layers. So the loans are
counted, and the last one to end puts things back.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn

from ray_torchsource._core.device import GPU_TYPES, resolve_device
from ray_torchsource._core.held import held
from ray_torchsource._core.tree import NARROWED_FOR_MPS


@dataclass
class _Loan:
    before: Any
    jobs: int = 0


_lock = threading.RLock()
_modes: dict[int, _Loan] = {}  # By a layer's id: whether it was training.
_homes: dict[int, _Loan] = {}  # By a model's id: the device that it came from, or None if it has not moved.


@contextlib.contextmanager
def borrowed(module: nn.Module, device: str | torch.device | None) -> Iterator[torch.device]:
    """Gives the device that the model's inputs go to."""
    with _on_device(module, device) as target, in_eval_mode(module):
        yield target


def gpus_of(model: Any) -> set[torch.device]:
    """The GPUs on which a model of any kind has its modules."""
    values = [model]
    if not isinstance(model, nn.Module):
        values += [value for _, value, _ in held(model, stop_at=_is_module)]
    devices = {device for module in filter(_is_module, values) for device in _devices_of(module)}
    return {device for device in devices if device.type in GPU_TYPES}


def _is_module(value: Any) -> bool:
    return issubclass(type(value), nn.Module)


def _devices_of(module: nn.Module) -> list[torch.device]:
    return list(dict.fromkeys(tensor.device for tensor in chain(module.parameters(), module.buffers())))


def _device_for(module: nn.Module, device: str | torch.device | None) -> torch.device:
    target = resolve_device(device)
    if device == "auto" and target.type == "mps":
        tensors = chain(module.parameters(), module.buffers())
        if any(tensor.dtype in NARROWED_FOR_MPS for tensor in tensors):
            return torch.device("cpu")
    return target


@contextlib.contextmanager
def _on_device(module: nn.Module, device: str | torch.device | None) -> Iterator[torch.device]:
    with _lock:
        homes = _devices_of(module)
        accelerators = [home for home in homes if home.type not in ("cpu", "meta")]
        # A model that its user has put on accelerators stays there, and may span several.
        stays = bool(accelerators) and device == "auto"
        target = accelerators[0] if stays else _device_for(module, device)
        must_move = not stays and homes not in ([], [target])
        if must_move and id(module) in _homes:
            raise ValueError(
                f"Another job is scoring with this model on {homes[0]}, so it cannot move to {target}. "
                "Give each thread a copy of the model."
            )
        loan = _homes.setdefault(id(module), _Loan(homes[0] if must_move else None))
        loan.jobs += 1
    try:
        if must_move:
            with _lock:
                module.to(target)
        yield target
    finally:
        with _lock:
            if _ends(_homes, module) and loan.before is not None:
                module.to(loan.before)


@contextlib.contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    # A frozen TorchScript module has no mode.
    layers = [layer for layer in module.modules() if hasattr(layer, "training")]
    with _lock:
        loans = [_modes.setdefault(id(layer), _Loan(layer.training)) for layer in layers]
        for loan in loans:
            loan.jobs += 1
    try:
        with _lock:
            _evaluate(module, layers)
        yield
    finally:
        with _lock:
            ended = [(layer, loan) for layer, loan in zip(layers, loans, strict=True) if _ends(_modes, layer)]
            for layer, loan in ended:
                # A layer's own `train` may undo what its `eval` did, but it also reaches all layers below.
                if layer.training != loan.before and len(ended) == len(layers):
                    with contextlib.suppress(NotImplementedError):
                        layer.train(loan.before)
                layer.training = loan.before


def _evaluate(module: nn.Module, layers: list[nn.Module]) -> None:
    if len(layers) == sum(1 for _ in module.modules()):
        # An exported graph refuses, since its mode was fixed by the export.
        with contextlib.suppress(NotImplementedError):
            module.eval()
            return
    for layer in layers:
        layer.training = False


def _ends(loans: dict[int, _Loan], module: nn.Module) -> bool:
    """Returns one loan, and says whether it was the last."""
    loan = loans[id(module)]
    loan.jobs -= 1
    if not loan.jobs:
        del loans[id(module)]
    return not loan.jobs
