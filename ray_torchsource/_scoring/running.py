"""Running a model over batches on one device."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ray_torchsource._core.device import (
    current_stream,
    has_streams,
    on_side_stream,
    one_ahead,
    prefetch_to_device,
    side_stream,
)
from ray_torchsource._core.hangs import named_if_stuck
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._core.tree import map_leaves, summary
from ray_torchsource._scoring.outputs import Outputs
from ray_torchsource._scoring.process import bound_kept_memory

# For a function that calls the model on its argument `inputs`.
name_the_batch = named_if_stuck(
    lambda names: f"The model, on {summary(getattr(names['inputs'], 'value', names['inputs']))},"
)


def run_batches(
    call: Callable[[Any], Any],
    batches: Iterable[Any],
    device: torch.device,
    *,
    autocast: bool | torch.dtype | None = None,
    watch: Stopwatch | None = None,
    moves_batches: bool = True,
) -> Iterator[Any]:
    """Yields `call(batch)` for each batch, as NumPy columns that share no memory with the model.

    With streams, a batch is fetched only after the next was launched, so the GPU never waits for Python.
    """
    watch = watch or Stopwatch()

    @name_the_batch
    def launch(inputs: Any) -> _Download:
        # Entered for each batch: held across a yield, these modes would leak into the consumer.
        # Under `inference_mode`, a tensor that the model caches would keep it from being trained later.
        with watch.phase("model"), torch.no_grad(), _precision(device, autocast):
            output = call(inputs)
            if device.type == "mps":  # Or else the copy would wait for the model, and be blamed for its time.
                torch.mps.synchronize()
        with watch.phase("copies"):
            return _Download(output, widen_half=bool(autocast))

    if moves_batches:
        batches = prefetch_to_device(batches, device)
    # Under `map`, a StopIteration from the model would pass for the end of the batches.
    downloads = (launch(batch) for batch in watch.timed("copies", iter(batches)))
    for download in one_ahead(downloads) if has_streams(device) else downloads:
        with watch.phase("model"):
            download.wait()
        with watch.phase("copies"):
            outputs = download.result()
            bound_kept_memory()
        yield outputs


def check_autocast(autocast: object) -> None:
    if autocast not in (None, True, False, torch.float16, torch.bfloat16):
        raise ValueError(f"autocast must be True, torch.float16 or torch.bfloat16, but got {autocast!r}.")


def _precision(
    device: torch.device, autocast: bool | torch.dtype | None
) -> contextlib.AbstractContextManager[object]:
    if not autocast:
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype=autocast if isinstance(autocast, torch.dtype) else None)


class _Download:
    """Outputs on their way to host memory. From a GPU they go on the side stream, beside the next batch."""

    def __init__(self, outputs: Outputs, *, widen_half: bool) -> None:
        self._narrow = (torch.bfloat16, torch.float16) if widen_half else (torch.bfloat16,)
        self._devices: set[torch.device] = set()
        self._outputs = map_leaves(self._start, outputs)
        self._events = [side_stream(device).record_event() for device in self._devices]

    def _start(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
        dtype = torch.float32 if leaf.dtype in self._narrow else leaf.dtype
        host = torch.empty(leaf.shape, dtype=dtype, device="cpu", pin_memory=has_streams(leaf.device))
        if not has_streams(leaf.device):
            return host.copy_(leaf.detach())
        # A copy on the device first, since the model's next call may write to the same buffer.
        own = leaf.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
        self._devices.add(leaf.device)
        (stream := side_stream(leaf.device)).wait_stream(current_stream(leaf.device))
        own.record_stream(stream)
        with on_side_stream(leaf.device):
            return host.copy_(own, non_blocking=True)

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
