"""How a job's DataLoader workers hand over their large arrays.

Torch would make new shared memory for each tensor, whose first touch costs a tenth of decoding a photo, and
which a container's small /dev/shm may not hold. So large arrays go through memory that is used again.
"""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ray_torchsource._columns.pickling import Pickled, pickle_with_buffers
from ray_torchsource._core.torch_compat.workers import iterate_as_worker
from ray_torchsource._jobs.local.messages import WorkerMessage
from ray_torchsource._jobs.segments import Segment

_AREA_BYTES = 2**28  # Only the pages that are written take memory.
_FREE = 0
_IN_USE = 1


class SharedMemory:
    """Areas of memory that forked workers share with this process.

    A worker writes a message's large arrays into a free area of its own, and this process copies them out
    and frees it. An area's first byte says whether it is in use.
    """

    def __init__(self, workers: int, areas_per_worker: int) -> None:
        self._areas_per_worker = areas_per_worker
        self._areas: list[np.ndarray] = []
        with suppress(OSError):  # What finds no area goes through the DataLoader's pipe.
            for _ in range(workers * areas_per_worker):
                self._areas.append(np.frombuffer(mmap.mmap(-1, _AREA_BYTES), np.uint8))

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker cannot have the areas."""
        return SharedMemory, (0, self._areas_per_worker)

    def clear(self) -> None:
        """Frees all areas, for workers that start anew."""
        for area in self._areas:
            area[0] = _FREE

    def write(self, worker: int | None, segments: Iterator[Segment], **fields: Any) -> WorkerMessage:
        """A message with the segments and `fields`. `worker` is None in the job's own process."""
        if worker is None:
            return WorkerMessage(list(segments), **fields)
        number = self._free_area(worker)
        # Torch's collate allocates shared memory where it knows that it is in a worker.
        made = list(iterate_as_worker(segments, None))
        data, buffers = pickle_with_buffers(made, room=0 if number is None else _AREA_BYTES - 1)
        if number is None or not buffers:
            return WorkerMessage(data, **fields)
        area = self._areas[number]
        area[0] = _IN_USE
        spans = []
        start = 1
        for buffer in buffers:
            span = slice(start, start + len(buffer))
            area[span] = buffer
            spans.append(span)
            start = span.stop
        return WorkerMessage(data, area=number, spans=tuple(spans), **fields)

    def read(self, message: WorkerMessage, *, pinned: bool) -> list[Segment]:
        """The message's segments. It frees their area."""
        if isinstance(message.content, list):
            return message.content
        if message.area is None:
            return Pickled(message.content, []).load()
        area = self._areas[message.area]
        segments = Pickled(message.content, [area[span] for span in message.spans]).load(pinned=pinned)
        area[0] = _FREE
        return segments

    def _free_area(self, worker: int) -> int | None:
        first = worker * self._areas_per_worker
        for number, area in enumerate(self._areas[first : first + self._areas_per_worker], first):
            if area[0] == _FREE:
                return number
        return None
