"""Recording the torch functions that one call of a network makes, as a graph.

The graph gives the network's result for every input of the same shape and type, because the recording is
given up at any function that is not listed here. Those that are listed draw no random numbers and show
Python no value of a tensor, so no branch can depend on one. Nor do the values matter, so the costly
functions are not computed.

No step of the graph writes to a tensor: `x.add_(y)` is recorded as `x.add(y)`. So no result depends on
which tensors share memory, and a kernel may return any layout.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ray_torchsource._core.torch_compat.models import ASSERTION, is_channels_last
from ray_torchsource._core.torch_compat.onednn import unobserved
from ray_torchsource._core.tree import leaves, map_leaves

_LAYERS = (
    *("conv2d", "linear", "batch_norm", "layer_norm", "group_norm", "normalize", "pad", "interpolate"),
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "adaptive_max_pool2d", "softmax", "log_softmax"),
    *("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "hardtanh", "hardswish", "hardsigmoid"),
)
_ARITHMETIC = (
    *("add", "sub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "exp", "abs", "addcmul", "__rsub__"),
    *("sigmoid", "tanh", "relu", "clamp", "softmax", "mean", "sum", "amax", "norm", "cat", "stack", "clone"),
)
# Whether these return a copy may depend on the layout, so nothing may write to their input or their result.
_VIEWS = (
    *("view", "reshape", "flatten", "permute", "transpose", "squeeze", "unsqueeze", "expand", "expand_as"),
    *("chunk", "split", "__getitem__", "contiguous", "to", "float"),
)
_WRITES = ("add_", "sub_", "mul_", "div_", "relu_", "sigmoid_", "clamp_")
_DROPOUTS = ("dropout", "dropout2d")
_SIZES = ("size", "dim", "numel", "__len__")
_PROPERTIES = ("shape", "ndim", "dtype", "device")

# The names of all that a recorded call may use of torch.
RECORDED_NAMES = frozenset(_LAYERS + _ARITHMETIC + _VIEWS + _WRITES + _DROPOUTS + _SIZES + _PROPERTIES)


def _functions(names: Sequence[str], *owners: Any) -> set[Any]:
    return {getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)}


_NEW_TENSORS = _functions(_LAYERS, functional) | _functions((*_ARITHMETIC, "__pow__"), torch, Tensor)
_VIEW_FUNCTIONS = _functions(_VIEWS, torch, Tensor)
_DROPOUT_FUNCTIONS = _functions(_DROPOUTS, functional)
_WITHOUT_WRITING = {getattr(Tensor, name): getattr(Tensor, name.removesuffix("_")) for name in _WRITES}
_METADATA = _functions(_SIZES, Tensor) | {getattr(Tensor, name).__get__ for name in _PROPERTIES}
# These treat each row alone, and those of the second set keep its shape and layout.
_RESHAPING_ROWS = _functions(["conv2d", "max_pool2d", "linear"], functional)
_KEEPING_ROWS = _functions(["batch_norm", "relu", "gelu", "silu", "hardtanh", "hardswish"], functional)


class Unrecordable(Exception):
    """The call does something that a graph cannot repeat. The message ends the sentence "The network ..."."""


def recorded(call: Callable[[Tensor], Any], example: Tensor) -> fx.Graph:
    """The graph of `call` for inputs like `example`. The network's own tensors are its steps' arguments.

    Each node whose result is a tensor has its `shape` and `dtype` in `meta`.
    """
    with unobserved():
        blank = torch.zeros_like(example)
    recorder = _Recorder(blank)
    with recorder:
        output = call(blank)
    return recorder.finished(output)


class _Recorder(TorchFunctionMode):
    """A mode sees only its own thread's calls, so other threads may use the network meanwhile."""

    def __init__(self, blank: Tensor) -> None:
        super().__init__()
        self._graph = fx.Graph()
        self._nodes = WeakIdKeyDictionary()  # By tensor: the node that has its present value.
        self._writable: set[fx.Node] = set()  # Those whose tensor is new, and has no view.
        self._failure: Unrecordable | None = None  # Kept, since the network's code may catch it.
        with unobserved():
            self._note(blank, self._graph.placeholder("images"))

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        try:
            with unobserved():
                return self._record(function, tuple(arguments), dict(keywords or {}))
        except Exception as error:
            self._failure = Unrecordable(f"uses {getattr(function, '__name__', function)} ({error})")
            raise self._failure from error

    def finished(self, output: Any) -> fx.Graph:
        """The output node lists the output's leaves, and has its form and their strides in `meta`."""
        if self._failure is not None:
            raise self._failure
        results = list(leaves(output))
        if not all(isinstance(result, Tensor) and result in self._nodes for result in results):
            raise Unrecordable("returns more than tensors that it has computed")
        node = self._graph.output([self._nodes[result] for result in results])
        node.meta["form"] = map_leaves(lambda _: 0, output)
        node.meta["strides"] = [torch.empty_like(result).stride() for result in results]
        return self._graph

    def _record(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if function in _METADATA or function is ASSERTION:
            return function(*arguments, **keywords)
        if keywords.get("training") or keywords.get("out") is not None or keywords.get("return_indices"):
            raise Unrecordable("in training mode, or with a second result")
        if function in _DROPOUT_FUNCTIONS:
            return arguments[0]
        if function in _WITHOUT_WRITING:
            return self._write(_WITHOUT_WRITING[function], arguments, keywords)
        if function in _VIEW_FUNCTIONS:
            return self._view(function, arguments, keywords)
        if function not in _NEW_TENSORS:
            raise Unrecordable("which is not known to be repeatable")
        if keywords.get("inplace"):
            return self._write(function, arguments, keywords | {"inplace": False})
        result = _without_the_cost(function, arguments, keywords)
        node = self._step(function, arguments, keywords)
        self._writable.add(node)
        return self._note(result, node)

    def _write(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
        target = arguments[0]
        result = _without_the_cost(function, arguments, keywords)
        is_alike = result.shape == target.shape and result.dtype == target.dtype
        if not is_alike or self._nodes.get(target) not in self._writable:
            raise Unrecordable("to write to its input, a weight or a tensor that has a view")
        node = self._step(function, arguments, keywords)
        self._writable.add(node)
        return self._note(target, node)

    def _view(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        source, *options = arguments
        is_indexed = function is Tensor.__getitem__ and any(isinstance(x, Tensor) for x in leaves(options))
        if is_indexed:
            raise Unrecordable("with a tensor as an index")
        result = function(*arguments, **keywords)
        if function is Tensor.view and result.dtype == source.dtype:  # Only some layouts have the view.
            function = Tensor.reshape
            arguments = (source, tuple(result.shape))
            keywords = {}
        self._writable.discard(self._nodes.get(source))
        if result is source:
            return result
        node = self._step(function, arguments, keywords)
        if isinstance(result, Tensor):
            return self._note(result, node)
        for position, part in enumerate(result):
            self._note(part, self._graph.create_node("call_function", _item, (node, position), name="item"))
        return result

    def _step(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> fx.Node:
        given = fx.node.map_aggregate((arguments, keywords), self._as_argument)
        return self._graph.create_node("call_function", function, *given, name="step")

    def _as_argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if type(value) not in (Tensor, nn.Parameter):
            raise Unrecordable(f"on a {type(value).__name__}")
        return self._nodes.get(value, value)

    def _note(self, tensor: Tensor, node: fx.Node) -> Tensor:
        self._nodes[tensor] = node
        node.meta.update(shape=tensor.shape, dtype=tensor.dtype)
        return tensor


def _item(parts: Sequence[Tensor], position: int) -> Tensor:
    return parts[position]


def _without_the_cost(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    """A new tensor with the shape, type and layout of the function's result."""
    takes_rows = function in _RESHAPING_ROWS or function in _KEEPING_ROWS
    if not (takes_rows and arguments and arguments[0].ndim == 4):
        result = function(*arguments, **keywords)
        if any(result is argument for argument in leaves((arguments, keywords))):
            raise Unrecordable("which returned its input")
        return result
    rows, *others = arguments
    of_no_row = function(rows[:0], *others, **keywords)
    if function in _KEEPING_ROWS:
        return torch.empty_like(rows)
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    layout = torch.contiguous_format
    if function is not functional.linear and any(map(is_channels_last, tensors)):
        layout = torch.channels_last
    return torch.empty((len(rows), *of_no_row.shape[1:]), dtype=of_no_row.dtype, memory_format=layout)
