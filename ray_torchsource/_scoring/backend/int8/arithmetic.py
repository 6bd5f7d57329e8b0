"""Giving each layer the kernel that a calibration asks for."""

from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from ray_torchsource._core.torch_compat.models import times_written
from ray_torchsource._scoring.backend.arithmetic import Arithmetic
from ray_torchsource._scoring.backend.convolutions import FloatKernel, Kernels, Packed, finite_nodes
from ray_torchsource._scoring.backend.fusing import Convolution
from ray_torchsource._scoring.backend.int8.convolutions import Int8Kernel, is_plain_pooling, max_pooled
from ray_torchsource._scoring.backend.int8.linear import Int8Linear
from ray_torchsource._scoring.backend.int8.vectors import from_text

Layers = dict[str, dict[str, Any]]  # The settings of each layer in int8, by its weight's name.


def named_weights(modules: list[nn.Module]) -> dict[str, nn.Parameter]:
    """Under names that are the same in every process."""
    return dict(nn.ModuleList(modules).named_parameters())


class _Made(NamedTuple):
    """A layer in int8, with its weight's memory and count of writes at that time."""

    linear: Int8Linear
    values: Tensor
    writes: int


class Int8(Arithmetic):
    """Scores in int8 the layers of `modules` that `layers` names."""

    is_exact = False

    def __init__(self, modules: list[nn.Module], layers: Layers) -> None:
        self._weights = named_weights(modules)  # Held, so that no other tensor gets the id of one.
        self._settings = {
            id(weight): layers[name] for name, weight in self._weights.items() if name in layers
        }
        self._linears: dict[int, _Made] = {}

    def kernels(self, convolutions: list[Convolution], packed: Packed) -> Kernels:
        in_int8 = [convolution for convolution in convolutions if id(convolution.weight) in self._settings]
        fused = {node for convolution in in_int8 for node in convolution.nodes}
        finite = finite_nodes(convolutions)
        kernels: Kernels = {}
        for convolution in convolutions:
            last = convolution.last
            if last not in fused:
                kernels[last] = FloatKernel(convolution, packed, finite)
                continue
            settings = self._settings[id(convolution.weight)]
            kernels[last] = Int8Kernel(convolution, packed, settings, gives_bytes=_may_be_bytes(last, fused))
            kernels |= {user: max_pooled for user in last.users if is_plain_pooling(user)}
        return kernels

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        settings = self._settings.get(id(weight))
        if settings is None:
            return super().product(x, weight, bias)
        writes = 0 if weight.is_inference() else times_written(weight)
        made = self._linears.get(id(weight))
        if made is None or made.writes != writes or made.values.data_ptr() != weight.data_ptr():
            made = _Made(Int8Linear(weight, from_text(settings["smoothing"])), weight.detach(), writes)
            self._linears[id(weight)] = made
        return made.linear(x, bias)


def _may_be_bytes(node: fx.Node, fused: set[fx.Node]) -> bool:
    """Whether only int8 kernels use its result, be it after one pooling."""
    return all(
        user in fused or (is_plain_pooling(user) and fused.issuperset(user.users)) for user in node.users
    )
