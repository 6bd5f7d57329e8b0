"""What a DataLoader worker sends.

Torch would make new shared memory for each tensor, whose first touch costs a tenth of decoding a photo, and
which a container's small /dev/shm may not hold. So large arrays go through memory that is used again.
"""

import mmap
import pickle
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ray_torchsource._columns.pickling import dumps
from ray_torchsource._core.errors import InWorker
from ray_torchsource._core.overlaps import Beginning
from ray_torchsource._core.storage import redact
from ray_torchsource._core.torch_compat.workers import iterate_as_worker
from ray_torchsource._jobs.pieces import Piece

_LARGE_BYTES = 2**16
_TRAY_BYTES = 2**28  # Only the pages that are written take memory.


class FirstLook(NamedTuple):
    """What a dataset's first samples show.

    Args:
        row_bytes: The size of the first good one. None if all failed.
        digests: That sample's, for each time that it was fetched.
        reason: Why they failed.
        has_crashed: One of them ends its process.
    """

    row_bytes: int | None
    digests: tuple[int, ...] = ()
    reason: str = ""
    has_crashed: bool = False


@dataclass
class Parcel:
    """The pieces of one chunk of samples.

    Args:
        content: The pieces. From another process they come pickled, with their large arrays in a tray.
        shard: Of a stream.
        asked: The positions that were asked for, of a map-style dataset.
        end: The position that was reached.
        last: A digest of the sample before that position, in a stream.
        beginning: A shard's first samples, once they have all gone by.
        rows: How many samples suit the next chunk.
        look: The answer to a request for a first look.
        tray, spans: Where the large arrays are.
        trace: The traceback of the error that it holds in the place of pieces.
    """

    content: Any
    shard: int = 0
    asked: range = range(0)
    end: int = 0
    last: int = 0
    beginning: Beginning | None = None
    rows: int = 0
    look: FirstLook | None = None
    tray: int | None = None
    spans: tuple[slice, ...] = ()
    trace: str | None = None

    @classmethod
    def of_error(cls, error: Exception) -> "Parcel":
        """Torch would make a new exception of the text, without its attributes and its notes."""
        try:
            pickle.loads(pickled := dumps(error))
        except Exception:
            pickled = dumps(RuntimeError(f"{type(error).__name__}: {error}"))
        return cls(pickled, trace=redact("".join(traceback.format_exception(error))))

    def check(self) -> "Parcel":
        if self.trace is not None:
            raise pickle.loads(self.content) from InWorker(f"\n{self.trace}")
        return self


class Trays:
    """Memory that forked workers share with this process. A tray's first byte says whether it is in use."""

    def __init__(self, workers: int, each: int) -> None:
        self._each, self._trays = each, list[np.ndarray]()
        with suppress(OSError):  # What finds no tray goes through the DataLoader's pipe.
            self._trays += (
                np.frombuffer(mmap.mmap(-1, _TRAY_BYTES), np.uint8) for _ in range(workers * each)
            )

    def clear(self) -> None:
        for tray in self._trays:
            tray[0] = 0

    def pack(self, worker: int | None, pieces: Iterator[Piece], **fields: Any) -> Parcel:
        """`worker` is None in the job's own process. `fields` are the parcel's."""
        if worker is None:
            return Parcel(list(pieces), **fields)
        own = range(len(self._trays))[worker * self._each : (worker + 1) * self._each]
        number, spans = next((n for n in own if not self._trays[n][0]), None), [slice(0, 1)]

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            start, content = spans[-1].stop, buffer.raw()
            if number is None or not _LARGE_BYTES <= len(content) <= _TRAY_BYTES - start:
                return True
            spans.append(slice(start, start + len(content)))
            self._trays[number][spans[-1]], self._trays[number][0] = np.frombuffer(content, np.uint8), 1
            return False

        # Torch's collate allocates shared memory where it knows that it is in a worker.
        pickled = dumps(list(iterate_as_worker(pieces, None)), stays_inside)
        return Parcel(pickled, tray=number if spans[1:] else None, spans=tuple(spans[1:]), **fields)

    def open(self, parcel: Parcel, *, pinned: bool) -> list[Piece]:
        if isinstance(parcel.content, list):
            return parcel.content
        buffers = []
        if parcel.tray is not None:
            tray = self._trays[parcel.tray]
            for span in parcel.spans:
                buffers.append(
                    torch.empty(span.stop - span.start, dtype=torch.uint8, pin_memory=pinned).numpy()
                )
                buffers[-1][:] = tray[span]
            tray[0] = 0
        return pickle.loads(parcel.content, buffers=buffers)
