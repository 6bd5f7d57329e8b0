"""Running a recorded graph, with kernels in the place of some of its steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ray_torchsource._core.tree import map_leaves
from ray_torchsource._scoring.backend.convolutions import Kernels
from ray_torchsource._scoring.backend.fusing import Convolution


class _Step(NamedTuple):
    node: fx.Node
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    frees: list[fx.Node]  # The results that no later step needs.


class Program:
    """A network's call on inputs of one shape. It never changes, so several threads may call it at once."""

    def __init__(self, graph: fx.Graph, convolutions: list[Convolution], kernels: Kernels) -> None:
        self.convolutions = convolutions
        self._graph = graph
        self._kernels = kernels
        self._input, *nodes, self._output = graph.nodes
        fused = {node: convolution for convolution in convolutions for node in convolution.nodes}
        needed = set(self._output.all_input_nodes)
        self._steps: list[_Step] = []
        for node in reversed(nodes):
            if node not in fused:
                step = _Step(node, kernels.get(node, node.target), node.args, node.kwargs, [])
                inputs = node.all_input_nodes
            elif node is fused[node].last:
                inputs = list(filter(None, [fused[node].source, fused[node].residual]))
                step = _Step(node, kernels[node], tuple(inputs), {}, [])
            else:
                continue
            step.frees.extend(set(inputs) - needed)
            needed.update(inputs)
            self._steps.append(step)
        self._steps.reverse()

    def with_kernels(self, kernels: Kernels) -> "Program":
        """The same call, with these in the place of some of its kernels."""
        return Program(self._graph, self.convolutions, self._kernels | kernels)

    def __call__(self, images: Tensor) -> Any:
        values = {self._input: images}
        for step in self._steps:
            arguments, keywords = fx.node.map_arg((step.arguments, step.keywords), values.__getitem__)
            values[step.node] = step.function(*arguments, **keywords)
            for node in step.frees:
                del values[node]
        nodes: Any = self._output.args[0]
        results = map(_laid_out, [values[node] for node in nodes], self._output.meta["strides"])
        return map_leaves(lambda _: next(results), self._output.meta["form"])


def _laid_out(result: Tensor, strides: tuple[int, ...]) -> Tensor:
    """With the strides that the network itself gives, since the code around it may take a `view`."""
    if result.stride() == strides:
        return result
    return torch.empty_strided(result.shape, strides, dtype=result.dtype).copy_(result)
