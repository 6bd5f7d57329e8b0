"""The convolutional networks inside a model, and how each batch gets through one."""

import functools
import logging
import threading
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from xxhash import xxh3_64_intdigest

from ray_torchsource._core.errors import is_out_of_memory
from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._core.torch_compat.models import (
    named_children,
    own_values,
    shallow_copy,
    state_of,
    with_children,
)
from ray_torchsource._core.tree import is_dense, tensor_bytes
from ray_torchsource._scoring.backend.arithmetic import Arithmetic
from ray_torchsource._scoring.backend.channels_last import LEAST_CONVOLUTIONS, with_channels_last
from ray_torchsource._scoring.backend.convolutions import NotFinite, Packed
from ray_torchsource._scoring.backend.fusing import convolutions_of
from ray_torchsource._scoring.backend.programs import Program
from ray_torchsource._scoring.backend.purity import can_be_copied, is_a_librarys, is_pure
from ray_torchsource._scoring.backend.recording import recorded
from ray_torchsource._scoring.backend.winograd.switching import WinogradSwitch

logger = logging.getLogger(__name__)

FUSED = "fused convolutions"
WINOGRAD = "Winograd"
# For one network. Where shapes keep changing, recording each would cost more than it gains.
_MOST_PROGRAMS = 16


class Owner(Protocol):
    """What a network needs of its back end."""

    used: set[str]
    packed: Packed
    expected_rows: int
    is_fixed: bool

    @property
    def arithmetic(self) -> Arithmetic:
        """The kernels for this thread's batch."""


class _Form(NamedTuple):
    """All that has to be the same for a batch to go through the same program."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    keywords: tuple[str, ...]
    arithmetic: Arithmetic


def with_fused_networks(module: nn.Module, owner: Owner) -> nn.Module:
    """A module that gives the same outputs, or `module` itself. Nothing in `module` is changed."""
    if not can_be_copied(module) or not has_convolutions(module):
        return module
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or not is_pure(module):  # The two are never called.
        return _with_fused_children(module, owner)
    return _Network(module, owner).duplicate


def _with_fused_children(module: nn.Module, owner: Owner) -> nn.Module:
    faster = {name: with_fused_networks(child, owner) for name, child in named_children(module)}
    if all(faster[name] is child for name, child in named_children(module)):
        return module
    return with_children(module, faster)


def has_convolutions(module: nn.Module) -> bool:
    """Enough to gain from other kernels."""
    return sum(isinstance(layer, nn.Conv2d) for layer in module.modules()) >= LEAST_CONVOLUTIONS


class _Network:
    """Stands in for the `forward` of a pure module. A batch of images goes through the program for its shape.

    Whatever a program cannot do, the module does itself, and so it raises the errors that it always has.

    Attributes:
        duplicate: A shallow copy of the module, whose `forward` this is.
    """

    def __init__(self, module: nn.Module, owner: Owner) -> None:
        self.__wrapped__ = module.forward  # It gives the names of the arguments.
        self._module = module
        self._owner = owner
        self._layers = list(module.modules())
        self._state = self._present_state()
        self.duplicate = shallow_copy(module)
        self.duplicate.forward = self
        self._state_of_duplicate = state_of([self.duplicate])
        self._lock = threading.Lock()
        self._programs: dict[_Form, Program | None] = {}  # None if there can be none.
        self._winograd = WinogradSwitch()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with onednn.unobserved():
            is_changed = self._present_state() != self._state
            is_duplicate_changed = state_of([self.duplicate]) != self._state_of_duplicate
        # The user's code has changed one of the two, so the packed weights and the graphs may be wrong.
        if is_changed:
            return self._module(*arguments, **keywords)
        if is_duplicate_changed:
            return type(self._module).forward(self.duplicate, *arguments, **keywords)
        given = [*arguments, *keywords.values()]
        if len(given) != 1 or not _is_images(given[0]) or not _is_plain_inference():
            return self._unfused(*arguments, **keywords)
        arithmetic = self._owner.arithmetic
        form = _Form(given[0].shape, given[0].stride(), given[0].dtype, tuple(keywords), arithmetic)
        program = self._program(form, given[0])
        if program is None:
            return self._unfused(*arguments, **keywords)
        faster = None
        if arithmetic.is_exact:
            faster = self._winograd.instead_of(program, len(given[0]), self._owner.expected_rows)
        try:
            output = (faster or program)(given[0])
        except (NotFinite, RuntimeError) as error:
            if not arithmetic.is_exact or is_out_of_memory(error):
                raise
            if not isinstance(error, NotFinite):  # Such as for want of a kernel for this shape.
                logger.debug("The program of %s failed: %s", type(self._module).__name__, error)
                self._programs[form] = None
            return self._module(*arguments, **keywords)
        self._owner.used.update([FUSED, WINOGRAD] if faster else [FUSED])
        return output

    def _present_state(self) -> tuple[list[Any], list[int]]:
        """Torch counts no write through `.data` or NumPy, so weights that any code can reach are read."""
        return state_of(self._layers), [] if self._owner.is_fixed else _digests_of_weights(self._module)

    @functools.cached_property
    def _unfused(self) -> nn.Module:
        if is_a_librarys(self._module):
            return with_channels_last(self._module, autocast=False, is_fixed=True)
        return _with_fused_children(self._module, self._owner)

    def _program(self, form: _Form, images: Tensor) -> Program | None:
        with self._lock:
            if form in self._programs:
                return self._programs[form]
            if len(self._programs) >= _MOST_PROGRAMS:
                if form.arithmetic.is_exact:
                    return None
                del self._programs[next(iter(self._programs))]
            self._programs[form] = self._recorded(form, images)
            return self._programs[form]

    def _recorded(self, form: _Form, images: Tensor) -> Program | None:
        def call(blank: Tensor) -> Any:
            if form.keywords:
                return self._module(**dict.fromkeys(form.keywords, blank))
            return self._module(blank)

        try:
            graph = recorded(call, images)
            convolutions = convolutions_of(graph)
            if not convolutions:  # Such as in float64.
                return None
            with onednn.unobserved():
                return Program(graph, convolutions, form.arithmetic.kernels(convolutions, self._owner.packed))
        except Exception as error:  # The module's own code may raise anything.
            logger.debug("%s is not fused: it %s", type(self._module).__name__, error)
            return None


def _digests_of_weights(module: nn.Module) -> list[int]:
    values = (value for layer in module.modules() for value in own_values(layer).values())
    tensors = [value.data for value in values if isinstance(value, Tensor) and not is_lazy(value)]
    return [xxh3_64_intdigest(_in_memory_order(tensor).data) for tensor in filter(is_dense, tensors)]


def _in_memory_order(tensor: Tensor) -> np.ndarray:
    """Its bytes, without a copy even if it is channels-last."""
    return tensor_bytes(tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)))


def _is_images(value: Any) -> bool:
    return is_dense(value) and value.is_cpu and value.ndim == 4 and value.numel() > 0


def _is_plain_inference() -> bool:
    return not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
