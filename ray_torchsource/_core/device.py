"""Choosing this process's device, and copying batches to it while it computes."""

import os
from collections.abc import Iterable, Iterator, MutableMapping
from functools import cache
from typing import Any, Generic, TypeVar

import torch

from ray_torchsource._core.tree import is_dense, map_leaves, map_values, to_device

T = TypeVar("T")
_LAUNCHERS_DEVICE = "ACCELERATE_TORCH_DEVICE"
_we_started_cuda = False


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Turns "auto" into this process's CUDA device, or the CPU where there is none. None is the CPU."""
    if device is None:
        return torch.device("cpu")
    if device == "auto":
        # Ray Train names each worker's device there. A worker that holds no GPU still sees all of them.
        has_gpu = torch.cuda.is_available() and os.environ.get(_LAUNCHERS_DEVICE) != "cpu"
        return _own_cuda_device() if has_gpu else torch.device("cpu")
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
    global _we_started_cuda
    was_started = torch.cuda.is_initialized()
    current, given = torch.cuda.current_device(), _launchers_index()
    _we_started_cuda |= torch.cuda.is_initialized() and not was_started
    # Device 0 is also what a process has before it chooses. It has chosen if it started CUDA or has
    # memory there, unless it has memory on the launcher's device too.
    chose_zero = (was_started and not _we_started_cuda) or torch.cuda.memory_reserved(0)
    chose = current or (chose_zero and not torch.cuda.memory_reserved(given))
    return torch.device("cuda", current if chose else given)


def _launchers_index() -> int:
    # Ray Train's LOCAL_RANK need not be its device's index.
    if (named := os.environ.get(_LAUNCHERS_DEVICE, "")).startswith("cuda:"):
        return torch.device(named).index
    # A launcher that shows each process one GPU still counts LOCAL_RANK up. -1 means no launcher.
    return max(int(os.environ.get("LOCAL_RANK") or 0), 0) % torch.cuda.device_count()


def prefetch_to_device(batches: Iterable[T], device: torch.device) -> Iterator[T]:
    """Yields each batch on `device`. On CUDA it reads one batch ahead, and copies it on a side stream."""
    if device.type != "cuda":
        for batch in batches:
            yield to_device(batch, device)
        return
    for upload in one_ahead(_uploads(batches, side_stream(device))):
        yield upload.result()


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since torch's allocator keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)


def _uploads(batches: Iterable[T], stream: torch.cuda.Stream) -> "Iterator[_Upload[T]]":
    for batch in batches:
        yield (upload := _Upload(batch, stream))
        upload.release_source()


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
        self._reads_source = False
        with torch.cuda.stream(stream):
            self._batch: T = map_leaves(self._start, batch)
        self._done = stream.record_event()

    def _start(self, leaf: Any) -> Any:
        if isinstance(leaf, MutableMapping):  # A tokenizer's output, whose own `to` would not pin.
            return map_values(lambda value: map_leaves(self._start, value), leaf)
        if not (is_dense(leaf) and leaf.is_cpu):
            return leaf
        # Torch's pinned allocator reuses a buffer only after the copies from it have ended.
        self._reads_source |= (is_pinned := leaf.is_pinned())
        staged = leaf if is_pinned else torch.empty_like(leaf, pin_memory=True).copy_(leaf)
        self._copies.append(staged.to(self._device, non_blocking=True))
        return self._copies[-1]

    def release_source(self) -> None:
        """The owner of a pinned tensor may fill it again for the next batch."""
        if self._reads_source:
            self._done.synchronize()

    def result(self) -> T:
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(self._done)
        for copy in self._copies:
            # Otherwise the side stream could reuse this memory while the consumer's kernels still read it.
            copy.record_stream(consumer)
        # An object with its own `to` hides its tensors from record_stream, so it moves on this stream.
        return to_device(self._batch, self._device)
