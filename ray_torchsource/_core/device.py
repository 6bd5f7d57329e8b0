"""Choosing this process's device, and copying batches to it while it computes."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch

from ray_torchsource._core.tree import is_dense, map_leaves, to_device

T = TypeVar("T")


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Turns "auto" into this process's CUDA device, or the CPU where there is none. None is the CPU."""
    if device is None:
        return torch.device("cpu")
    if device == "auto":
        return _own_cuda_device() if torch.cuda.is_available() else torch.device("cpu")
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"device must be 'auto', None or a torch device such as 'cpu' or 'cuda:0', but got {device!r}."
        ) from error
    if resolved.type != "cuda":
        return resolved
    if not torch.cuda.is_available():
        raise ValueError(
            f"device={device!r} needs CUDA, which this process does not have. "
            "Pass device='auto' to use a GPU only where there is one."
        )
    return _own_cuda_device() if resolved.index is None else resolved


def _own_cuda_device() -> torch.device:
    # Device 0 is also what a process has before it chooses, so only another one proves a choice.
    if current := torch.cuda.current_device():
        return torch.device("cuda", current)
    # Ray Train names each worker's device here. Its LOCAL_RANK need not be that device's index.
    named = os.environ.get("ACCELERATE_TORCH_DEVICE", "")
    if named.startswith("cuda:"):
        return torch.device(named)
    # A launcher that shows each process one GPU still counts LOCAL_RANK up. -1 means no launcher.
    local_rank = max(int(os.environ.get("LOCAL_RANK") or 0), 0)
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def prefetch_to_device(batches: Iterable[T], device: torch.device) -> Iterator[T]:
    """Yields each batch on `device`. On CUDA it reads one batch ahead, and copies it on a side stream."""
    if device.type != "cuda":
        for batch in batches:
            yield to_device(batch, device)
        return
    stream = torch.cuda.Stream(device)
    for upload in one_ahead(_Upload(batch, stream) for batch in batches):
        yield upload.result()


def one_ahead(items: Iterable[T]) -> Iterator[T]:
    """Yields each item once the next has been made. An error comes after every item made before it."""
    held: list[T] = []
    source = iter(items)
    while True:
        try:
            held.append(next(source))
        except StopIteration:
            break
        except Exception:
            yield from held
            raise
        if len(held) == 2:
            yield held.pop(0)
    yield from held


class _Upload(Generic[T]):
    """A batch whose tensors are on their way to a GPU."""

    def __init__(self, batch: T, stream: torch.cuda.Stream) -> None:
        self._device = stream.device
        self._copies: list[torch.Tensor] = []
        with torch.cuda.stream(stream):
            self._batch: T = map_leaves(self._start, batch)
        self._done = stream.record_event()

    def _start(self, leaf: Any) -> Any:
        if not (is_dense(leaf) and leaf.is_cpu):
            return leaf
        # Torch's pinned allocator reuses a buffer only after the copies from it have ended. A tensor
        # that was pinned already is staged too, since its owner may refill it before the copy runs.
        staged = torch.empty_like(leaf, pin_memory=True).copy_(leaf)
        self._copies.append(staged.to(self._device, non_blocking=True))
        return self._copies[-1]

    def result(self) -> T:
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(self._done)
        for copy in self._copies:
            # Otherwise the side stream could reuse this memory while the consumer's kernels still read it.
            copy.record_stream(consumer)
        # An object with its own `to` hides its tensors from record_stream, so it moves on this stream.
        return to_device(self._batch, self._device)
