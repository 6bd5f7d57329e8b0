"""Finding each convolution of a graph, with the steps after it that the same kernel can do.

Those are a batch norm, the addition of a residual and an activation, in that order.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from ray_torchsource._core.torch_compat.onednn import Activation, Geometry

_RELU = Activation("relu")
_ACTIVATIONS: dict[Any, Activation] = {
    functional.relu: _RELU,
    torch.relu: _RELU,
    Tensor.relu: _RELU,
    functional.relu6: Activation("hardtanh", (0.0, 6.0)),
    functional.hardswish: Activation("hardswish"),
    functional.silu: Activation("swish"),
}
_CONVOLUTION_DEFAULTS = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_LARGEST_WEIGHT = 1e6


class BatchNorm(NamedTuple):
    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float


@dataclass
class Convolution:
    """`activation(norm(conv2d(source)) + residual)`, which is what the node `last` of the graph gives."""

    source: fx.Node
    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    nodes: list[fx.Node]  # All that it stands for, in order.
    norm: BatchNorm | None = None
    residual: fx.Node | None = None
    activation: Activation = field(default_factory=Activation)
    may_overwrite_residual: bool = False

    @property
    def last(self) -> fx.Node:
        return self.nodes[-1]

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for the convolutions of two graphs that have the same folded weights and geometry."""
        tensors = [self.weight, self.bias, *(self.norm or ())[:4]]
        return *map(id, tensors), self.norm and self.norm.eps, repr(self.geometry)

    def without_activation(self) -> "Convolution":
        """Without its residual too."""
        return replace(self, residual=None, activation=Activation())

    def folded(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias that do the batch norm's work too."""
        weight = self.weight.detach()
        bias = weight.new_zeros(len(weight)) if self.bias is None else self.bias.detach()
        if self.norm is not None:
            factor = torch.rsqrt(self.norm.variance + self.norm.eps)
            if self.norm.weight is not None:
                factor = factor * self.norm.weight
            weight = weight * factor[:, None, None, None]
            bias = (bias - self.norm.mean) * factor
            if self.norm.bias is not None:
                bias = bias + self.norm.bias
        if not (is_within(weight, _LARGEST_WEIGHT) and is_within(bias, _LARGEST_WEIGHT)):
            raise OverflowError("has weights that are NaN or huge")
        return weight, bias.contiguous()


def is_within(tensor: Tensor, bound: float) -> bool:
    """False for NaN too."""
    return bool(tensor.amax() < bound) and bool(tensor.amin() > -bound)


def convolutions_of(graph: fx.Graph) -> list[Convolution]:
    """Those in float32 whose weights are the network's own."""
    found = []
    taken: set[fx.Node] = set()  # Both summands of an addition may be convolutions.
    for node in graph.nodes:
        convolution = _plain_convolution(node)
        if convolution is None:
            continue
        for take in (_take_norm, _take_residual, _take_activation):
            users = list(convolution.last.users)
            if len(users) == 1 and users[0] not in taken and take(convolution, users[0]):
                convolution.nodes.append(users[0])
        taken.update(convolution.nodes)
        found.append(convolution)
    _mark_spent_residuals(graph, found)
    return found


def _mark_spent_residuals(graph: fx.Graph, convolutions: list[Convolution]) -> None:
    """Finds the residuals that a kernel has made, and that only earlier kernels read. None has a view."""
    positions = {node: position for position, node in enumerate(graph.nodes)}
    owners = {node: convolution for convolution in convolutions for node in convolution.nodes}
    for convolution in convolutions:
        residual = convolution.residual
        if residual is None or residual not in owners or residual is convolution.source:
            continue
        # A kernel runs in the place of its last node.
        convolution.may_overwrite_residual = all(
            user in owners and positions[owners[user].last] <= positions[convolution.last]
            for user in residual.users
        )


def _plain_convolution(node: fx.Node) -> Convolution | None:
    if node.target is not functional.conv2d or node.meta["dtype"] != torch.float32:
        return None
    names = ["input", "weight", *_CONVOLUTION_DEFAULTS]
    given: dict[str, Any] = _CONVOLUTION_DEFAULTS | dict(zip(names, node.args, strict=False)) | node.kwargs
    if node.all_input_nodes != [given["input"]] or isinstance(given["weight"], fx.Node):
        return None
    if len(node.meta["shape"]) != 4 or isinstance(given["padding"], str):
        return None
    pairs = [as_pair(given[name]) for name in ("stride", "padding", "dilation")]
    geometry = Geometry(pairs[0], pairs[1], pairs[2], given["groups"])
    return Convolution(given["input"], given["weight"], given["bias"], geometry, [node])


def as_pair(value: Any) -> list[int]:
    """A size as torch takes it, for the height and the width."""
    if isinstance(value, int):
        return [value, value]
    return [value[0], value[-1]]


def _take_norm(convolution: Convolution, node: fx.Node) -> bool:
    if node.target is not functional.batch_norm or node.all_input_nodes != [node.args[0]]:
        return False
    arguments: Any = node.args
    options: Any = node.kwargs
    convolution.norm = BatchNorm(*arguments[1:], options["weight"], options["bias"], options["eps"])  # type: ignore[call-arg]
    return True


def _take_residual(convolution: Convolution, node: fx.Node) -> bool:
    summands = node.all_input_nodes
    if node.target not in (Tensor.add, torch.add) or node.kwargs or len(summands) != 2:
        return False
    if summands[0].meta != summands[1].meta:  # Their shapes and types.
        return False
    (convolution.residual,) = (summand for summand in summands if summand is not convolution.last)
    return True


def _take_activation(convolution: Convolution, node: fx.Node) -> bool:
    activation = _ACTIVATIONS.get(node.target)
    if node.target is functional.hardtanh:
        bounds: Any = (node.kwargs["min_val"], node.kwargs["max_val"])
        activation = Activation("hardtanh", tuple(map(float, bounds)))
    if activation is None or (convolution.residual is not None and activation != _RELU):
        return False
    convolution.activation = activation
    return True
