"""Running a model over batches on one device."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import torch

from ray_torchsource._core.device import one_ahead, prefetch_to_device
from ray_torchsource._core.hangs import named_if_stuck
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._core.torch_compat import uncompiled
from ray_torchsource._core.tree import map_leaves, summary
from ray_torchsource._scoring.outputs import Outputs, name_outputs


class Scorer(Protocol):
    """A model with all that calling it takes."""

    def __call__(self, batches: Iterable[Any], watch: Stopwatch, /) -> Iterator[Any]:
        """Yields one output for each batch, in order, and books its time. It may read ahead."""


def run_batches(
    call: Callable[[Any], Any],
    batches: Iterable[Any],
    device: torch.device,
    *,
    autocast: bool | torch.dtype | None = None,
    watch: Stopwatch | None = None,
) -> Iterator[Outputs]:
    """Yields `call(batch)` for each batch, as NumPy columns that share no memory with the model.

    On CUDA a batch is fetched only after the next was launched, so the GPU never waits for Python.
    """
    watch = watch or Stopwatch()

    @named_if_stuck(lambda names: f"The model, on {summary(names['inputs'])},")
    def launch(inputs: Any) -> _Download:
        # Entered for each batch: held across a yield, these modes would leak into the consumer.
        with watch.phase("model"), torch.inference_mode(), _precision(device, autocast):
            output = call(inputs)
        with watch.phase("copies"):
            return _Download(name_outputs(output), widen_half=bool(autocast))

    # Under `map`, a StopIteration from the model would pass for the end of the batches.
    downloads = (launch(batch) for batch in watch.timed("copies", prefetch_to_device(batches, device)))
    for download in one_ahead(downloads) if device.type == "cuda" else downloads:
        with watch.phase("model"):
            download.wait()
        with watch.phase("copies"):
            outputs = download.result()
        yield outputs


def _precision(
    device: torch.device, autocast: bool | torch.dtype | None
) -> contextlib.AbstractContextManager[object]:
    if not autocast:
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype=autocast if isinstance(autocast, torch.dtype) else None)


class _Download:
    """Outputs on their way to host memory.

    The copies are queued on the model's own stream, so they end before its next call can reuse a buffer.
    """

    def __init__(self, outputs: Outputs, *, widen_half: bool) -> None:
        self._narrow = (torch.bfloat16, torch.float16) if widen_half else (torch.bfloat16,)
        self._devices: set[torch.device] = set()
        self._outputs = map_leaves(self._start, outputs)
        self._events = [torch.cuda.current_stream(device).record_event() for device in self._devices]

    def _start(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
        dtype = torch.float32 if leaf.dtype in self._narrow else leaf.dtype
        if leaf.is_cuda:
            self._devices.add(leaf.device)
        host = torch.empty(leaf.shape, dtype=dtype, device="cpu", pin_memory=leaf.is_cuda)
        return host.copy_(leaf.detach().to(dtype), non_blocking=leaf.is_cuda)

    def wait(self) -> None:
        for event in self._events:
            event.synchronize()

    def result(self) -> Outputs:
        def to_numpy(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            # Pinned memory is scarce, and a block's outputs are held until its last batch.
            return leaf.numpy().copy() if self._devices else leaf.numpy()

        return map_leaves(to_numpy, self._outputs)


def argument_names(model: torch.nn.Module) -> frozenset[str]:
    """The names under which the model's `forward` takes keyword arguments."""
    # torch.compile's wrapper takes (*args, **kwargs), and passes them on.
    forward = uncompiled(model).forward
    if hasattr(forward, "schema"):  # TorchScript
        return frozenset(argument.name for argument in forward.schema.arguments[1:])
    parameters = inspect.signature(forward).parameters.values()
    return frozenset(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
