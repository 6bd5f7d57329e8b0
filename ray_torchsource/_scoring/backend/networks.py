"""The convolutional networks inside a model, and how each batch gets through one."""

import functools
import logging
import threading
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._core.torch_compat.models import named_children, shallow_copy, state_of, with_children
from ray_torchsource._core.tree import is_dense
from ray_torchsource._scoring.backend.channels_last import LEAST_CONVOLUTIONS, with_channels_last
from ray_torchsource._scoring.backend.convolutions import NotFinite, Packed, float_kernels
from ray_torchsource._scoring.backend.fusing import convolutions_of
from ray_torchsource._scoring.backend.programs import Program
from ray_torchsource._scoring.backend.purity import can_be_copied, is_a_librarys, is_pure
from ray_torchsource._scoring.backend.recording import recorded

logger = logging.getLogger(__name__)

FUSED = "fused convolutions"
_MOST_PROGRAMS = (
    16  # For one network. Where shapes keep changing, recording each would cost more than it gains.
)


class Owner(Protocol):
    """What a network needs of its back end."""

    used: set[str]


def with_fused_networks(module: nn.Module, owner: Owner) -> nn.Module:
    """A module that gives the same outputs, or `module` itself. Nothing in `module` is changed."""
    if not can_be_copied(module) or _count_convolutions(module) < LEAST_CONVOLUTIONS:
        return module
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or not is_pure(module):  # The two are never called.
        return _with_fused_children(module, owner)
    duplicate = shallow_copy(module)
    duplicate.forward = _Network(module, owner)
    return duplicate


def _with_fused_children(module: nn.Module, owner: Owner) -> nn.Module:
    faster = {name: with_fused_networks(child, owner) for name, child in named_children(module)}
    if all(faster[name] is child for name, child in named_children(module)):
        return module
    return with_children(module, faster)


def _count_convolutions(module: nn.Module) -> int:
    return sum(isinstance(layer, nn.Conv2d) for layer in module.modules())


class _Network:
    """Stands in for the `forward` of a pure module. A batch of images goes through the program for its shape.

    Whatever a program cannot do, the module does itself, and so it raises the errors that it always has.
    """

    def __init__(self, module: nn.Module, owner: Owner) -> None:
        self.__wrapped__ = module.forward  # It gives the names of the arguments.
        self._module = module
        self._owner = owner
        self._layers = list(module.modules())
        self._state = state_of(self._layers)
        self._lock = threading.Lock()
        self._programs: dict[Any, Program | None] = {}  # By the input's form. None if there can be none.
        self._packed: Packed = {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with onednn.unobserved():
            is_changed = state_of(self._layers) != self._state
        if is_changed:  # By the user's code, so the packed weights and the graphs may be wrong.
            return self._module(*arguments, **keywords)
        given = [*arguments, *keywords.values()]
        if len(given) != 1 or not _is_images(given[0]) or not _is_plain_inference():
            return self._unfused(*arguments, **keywords)
        form = (given[0].shape, given[0].stride(), given[0].dtype, *keywords)
        program = self._program(form, given[0], list(keywords))
        if program is not None:
            try:
                output = program(given[0])
            except NotFinite:
                return self._module(*arguments, **keywords)
            except RuntimeError as error:  # Such as for want of memory, or of a kernel for this shape.
                logger.debug("The program of %s failed: %s", type(self._module).__name__, error)
                self._programs[form] = None
            else:
                self._owner.used.add(FUSED)
                return output
        return self._unfused(*arguments, **keywords)

    @functools.cached_property
    def _unfused(self) -> nn.Module:
        if is_a_librarys(self._module):
            return with_channels_last(self._module, autocast=False)
        return _with_fused_children(self._module, self._owner)

    def _program(self, form: Any, images: Tensor, keywords: list[str]) -> Program | None:
        with self._lock:
            if form not in self._programs and len(self._programs) < _MOST_PROGRAMS:
                try:
                    self._programs[form] = self._recorded(images, keywords)
                except Exception as error:  # The module's own code may raise anything.
                    logger.debug("%s is not fused: it %s", type(self._module).__name__, error)
                    self._programs[form] = None
            return self._programs.get(form)

    def _recorded(self, images: Tensor, keywords: list[str]) -> Program:
        def call(blank: Tensor) -> Any:
            return self._module(**{keywords[0]: blank}) if keywords else self._module(blank)

        graph = recorded(call, images)
        convolutions = convolutions_of(graph)
        with onednn.unobserved():
            return Program(graph, convolutions, float_kernels(convolutions, self._packed))


def _is_images(value: Any) -> bool:
    return is_dense(value) and value.is_cpu and value.ndim == 4 and value.numel() > 0


def _is_plain_inference() -> bool:
    return not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
