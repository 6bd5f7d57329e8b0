"""Changes that make a convolutional model faster, each kept only if it proves faster and as exact."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ray_torchsource._core.errors import is_out_of_memory
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._core.torch_compat.models import is_compiled, without_tf32
from ray_torchsource._core.tree import map_leaves, map_values
from ray_torchsource._scoring.inputs import Batch
from ray_torchsource._scoring.outputs import Outputs, agree
from ray_torchsource._scoring.winograd import Winograd, suited

logger = logging.getLogger(__name__)

# Of an output's largest magnitude. Adding float32 numbers in another order stays well below it.
ROUNDING = 3e-5
CHECKED_BATCHES = 2
_CHECKED_ROWS = 4
_LEAST_GAIN = 1.02
# Each sets one attribute of one layer. The model's own tensors are never written to.
Edits = list[tuple[nn.Module, str, Any]]
Call = Callable[[], Outputs]


class Tuner:
    """It tunes on the first batches that it runs. `undo` gives the model back as it was."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._convolutions = [layer for layer in model.modules() if type(layer) is nn.Conv2d]
        self._batches_left = CHECKED_BATCHES * (bool(self._convolutions) and not is_compiled(model))
        self._undoing: Edits = []
        self.kept: list[str] = []

    def run(self, batch: Batch, call: Callable[[Batch], Outputs], *, spare: bool = False) -> Outputs:
        """`call(batch)`, after tuning on it if it is one of the first.

        A model may write to its input and then fail. With `spare`, the batch stays fit for another try.
        """
        if self._batches_left:
            self._try_on(batch, call)
        try:
            return call(map_leaves(_cloned, batch) if spare or self.kept else batch)
        except Exception as error:  # A branch that the first batches did not take may refuse a change.
            if is_out_of_memory(error) or not self.undo():
                raise
        return self.run(batch, call, spare=spare)

    def _try_on(self, batch: Batch, call: Callable[[Batch], Outputs]) -> None:
        def on_first(rows: int) -> Call:  # On copies, since a model may write to its input.
            return lambda: call(map_leaves(_cloned, batch.slice(0, rows)))

        self._batches_left -= 1
        few = on_first(_CHECKED_ROWS)
        try:
            if self._batches_left == CHECKED_BATCHES - 1:
                self._tune(few, few if self._device.type == "cpu" else on_first(batch.rows))
            elif self.kept:
                tuned, edits = self._exactly(few), self._revert(0)
                self.kept = self.kept if agree(self._exactly(few), tuned, ROUNDING) else []
                self._apply(edits if self.kept else [])
        except Exception as error:  # If the fault is the model's own, the real call meets it too.
            self.undo()
            self._batches_left = CHECKED_BATCHES * is_out_of_memory(error)

    def undo(self) -> bool:
        """Says whether there was anything to undo."""
        self.kept, self._batches_left = [], 0
        return bool(self._revert(0))

    def _tune(self, few: Call, timed: Call) -> None:
        with _pairs_seen(self._model) as pairs:
            untouched = self._exactly(few)
        best = self._seconds(timed)
        for name, make in (
            ("channels_last", self._channels_last),
            ("folded batch norm", lambda: _folded(pairs)),
            ("Winograd's method", self._winograd),
        ):
            before = len(self._undoing)
            with contextlib.suppress(Exception):  # A `view` refuses channels_last, for one.
                is_exact = self._apply(make) and agree(untouched, self._exactly(few), ROUNDING)
                if is_exact and (seconds := self._seconds(timed)) * _LEAST_GAIN < best:
                    best, before = seconds, len(self._undoing)
                    self.kept.append(name)
            self._revert(before)
        logger.info("Tuning kept: %s.", ", ".join(self.kept) or "nothing")

    def _channels_last(self) -> Edits:
        # Unlike `contiguous`, `clone` gives a 1 x 1 kernel the strides too.
        return [
            (layer, "weight", _frozen(layer.weight.clone(memory_format=torch.channels_last)))
            for layer in self._convolutions
        ]

    def _winograd(self) -> Edits:
        if torch.is_autocast_enabled("cpu"):
            return []
        return [(layer, "forward", Winograd(layer)) for layer in suited(self._convolutions)]

    def _apply(self, edits: Edits | Callable[[], Edits]) -> bool:
        with torch.inference_mode(False), torch.no_grad():
            made = edits() if callable(edits) else edits
        for layer, name, value in made:
            self._undoing.append(_swap(layer, name, value))
        return bool(made)

    def _revert(self, length: int) -> Edits:
        """Returns the edits that would bring the changes back."""
        return [_swap(*self._undoing.pop()) for _ in self._undoing[length:]][::-1]

    def _exactly(self, call: Call) -> Outputs:
        """In full precision, where only rounding can hide a change."""
        with RandomStream(0), torch.autocast(self._device.type, enabled=False), without_tf32():
            return map_leaves(_cloned, call())  # The next call may fill the same buffers.

    def _seconds(self, call: Call) -> float:
        if self._device.type != "cpu":
            return min(self._timed(call, time.perf_counter) for _ in range(3))
        # One thread's CPU time, since the workers that fetch are busy on the same cores just now.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return self._timed(call, time.thread_time)
        finally:
            torch.set_num_threads(threads)

    def _timed(self, call: Call, clock: Callable[[], float]) -> float:
        wait = torch.accelerator.synchronize if self._device.type != "cpu" else lambda _: None
        with RandomStream(0):
            wait(self._device)
            started = clock()
            call()
            wait(self._device)
            return clock() - started


def _swap(layer: nn.Module, name: str, value: Any) -> tuple[nn.Module, str, Any]:
    old = vars(layer).get(name) if name == "forward" else getattr(layer, name)
    if name == "forward" and value is None:
        delattr(layer, name)
    else:
        setattr(layer, name, value)
    return layer, name, old


def _cloned(leaf: Any) -> Any:
    if isinstance(leaf, Mapping):
        return map_values(partial(map_leaves, _cloned), leaf)
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf


def _frozen(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


@contextlib.contextmanager
def _pairs_seen(model: nn.Module) -> Iterator[list[tuple[Any, Any]]]:
    """Finds, in one call, each batch norm whose input is a convolution's output. Neither runs twice."""
    pairs: list[tuple[Any, Any]] = []
    calls: Counter[nn.Module] = Counter()
    latest: list[Any] = [None, None]

    def note(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        calls[layer] += 1
        if type(layer) is nn.Conv2d:
            latest[:] = layer, output
        elif inputs and inputs[0] is latest[1]:
            pairs.append((latest[0], layer))

    layers = [layer for layer in model.modules() if type(layer) in (nn.Conv2d, nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    try:
        yield pairs
    finally:
        for hook in hooks:
            hook.remove()
        pairs[:] = [pair for pair in pairs if calls[pair[0]] == calls[pair[1]] == 1]


def _folded(pairs: list[tuple[Any, Any]]) -> Edits:
    edits: Edits = []
    for layer, norm in pairs:
        if norm.running_mean is not None and not norm.training and layer.weight.dtype == torch.float32:
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            weight, bias = fuse_conv_bn_weights(layer.weight, layer.bias, *statistics)
            weight = _frozen(torch.empty_like(layer.weight).copy_(weight))
            edits += [(layer, "weight", weight), (layer, "bias", _frozen(bias)), (norm, "forward", _same)]
    return edits


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
