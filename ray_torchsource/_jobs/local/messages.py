"""What a job's DataLoader worker sends back."""

import pickle
import traceback
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray_torchsource._columns.pickling import dumps
from ray_torchsource._core.errors import InWorker
from ray_torchsource._core.storage import redact
from ray_torchsource._reading.sameness.overlaps import Beginning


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
class WorkerMessage:
    """A worker's answer: the segments of one chunk of samples, a first look, or an error.

    Args:
        content: The segments. From another process they come pickled, without their large arrays.
        shard: Of a stream.
        asked: The positions that were asked for, of a map-style dataset.
        end: The position that was reached.
        last: A digest of the sample before that position, in a stream.
        beginning: A shard's first samples, once they have all gone by.
        rows: How many samples suit the next chunk.
        look: The answer to a request for a first look.
        area: The area of `SharedMemory` that holds the large arrays, if there are any.
        spans: Where each of them lies in it.
        trace: The traceback of the error that it holds in the place of segments.
    """

    content: Any
    shard: int = 0
    asked: range = range(0)
    end: int = 0
    last: int = 0
    beginning: Beginning | None = None
    rows: int = 0
    look: FirstLook | None = None
    area: int | None = None
    spans: tuple[slice, ...] = ()
    trace: str | None = None

    @classmethod
    def of_error(cls, error: Exception) -> "WorkerMessage":
        """Torch would make a new exception of the text, without its attributes and its notes."""
        try:
            pickle.loads(pickled := dumps(error))
        except Exception:
            pickled = dumps(RuntimeError(f"{type(error).__name__}: {error}"))
        return cls(pickled, trace=redact("".join(traceback.format_exception(error))))

    def check(self) -> "WorkerMessage":
        if self.trace is not None:
            raise pickle.loads(self.content) from InWorker(f"\n{self.trace}")
        return self
