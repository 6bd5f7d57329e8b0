"""What a DataLoader worker sends. Only large tensors go through shared memory, which costs time for each."""

import functools
import io
import pickle
import shutil
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ray_torchsource._columns.pickling import dumps
from ray_torchsource._core.errors import InWorker
from ray_torchsource._core.storage import redact
from ray_torchsource._core.torch_compat import iterate_as_worker
from ray_torchsource._core.tree import is_dense
from ray_torchsource._jobs.pieces import Piece

_LARGE_BYTES = 2**18
_ROOMY_BYTES = 2**30


@functools.cache
def _has_room() -> bool:
    """A container often has only 64 MB of shared memory, and a worker that fills it is killed."""
    try:
        return shutil.disk_usage("/dev/shm").free > _ROOMY_BYTES
    except OSError:
        return True


@dataclass
class Parcel:
    """`end` is the position that its shard has reached, and `rows` how many samples suit one parcel."""

    pickled: bytes
    large: list[torch.Tensor]
    shard: int
    end: int
    rows: int
    trace: str | None = None  # Of the error that it holds in the place of pieces.

    @classmethod
    def of(cls, pieces: Iterator[Piece], shard: int, end: int, rows: int) -> "Parcel":
        large: list[torch.Tensor] = []

        def set_aside(value: Any) -> int | None:
            if not (is_dense(value) and value.nbytes >= _LARGE_BYTES):
                return None
            # A view would take all of its storage along.
            is_view = value.untyped_storage().nbytes() > value.nbytes
            large.append(value.detach().clone() if is_view else value.detach())
            return len(large) - 1

        if _has_room():
            return cls(dumps(list(pieces), set_aside), large, shard, end, rows)
        # Torch's collate would allocate there too, if it knew that it is in a worker.
        return cls(dumps(list(iterate_as_worker(pieces, None))), large, shard, end, rows)

    @classmethod
    def of_error(cls, error: Exception) -> "Parcel":
        """Torch would make a new exception of the text, without its attributes and its notes."""
        trace = redact("".join(traceback.format_exception(error)))
        try:
            pickle.loads(pickled := dumps(error))
        except Exception:
            pickled = dumps(RuntimeError(f"{type(error).__name__}: {error}"))
        return cls(pickled, [], 0, 0, 0, trace)

    def check(self) -> "Parcel":
        if self.trace is not None:
            raise pickle.loads(self.pickled) from InWorker(f"\n{self.trace}")
        return self

    def open(self) -> list[Piece]:
        large = self.large

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> torch.Tensor:
                return large[number]

        try:
            return Unpickler(io.BytesIO(self.pickled)).load()
        finally:
            large.clear()  # The class is in a cycle, and so outlives this call.
