"""Checking that a retried task's stages give as many rows and bytes as its earlier attempt did.

Ray cuts a task's output into blocks by their bytes, and takes from a retry only the blocks that the earlier
attempt had not sent. If a stage's output has other sizes the second time, the two do not fit together.
"""

import json
import threading
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pyarrow as pa
from ray.experimental import internal_kv

from ray_torchsource._ray.compat.processes import task_attempt
from ray_torchsource._ray.notes import NOTES, note, recall

_PREFIX = "replay:"
_made = threading.local()


def count_output(table: pa.Table) -> None:
    """A stage that runs the user's code calls this with each table that it gives to Ray."""
    _made.sizes = zlib.crc32(f"{table.num_rows} {table.nbytes}".encode(), getattr(_made, "sizes", 0))


def replays_checked(blocks: Iterable[Any]) -> Iterator[Any]:
    """A task's output blocks. Before each is sent, it notes the sizes of all that has gone into them."""
    task, attempt = task_attempt()
    key = _PREFIX + task
    earlier = json.loads((recall(key) if attempt else None) or b"[]")
    sent: list[int] = []
    _made.sizes = 0
    for block in blocks:
        sent.append(_made.sizes)
        if len(sent) <= len(earlier) and sent[-1] != earlier[len(sent) - 1]:
            raise _other_sizes()
        if len(sent) > len(earlier) and _made.sizes:
            note(key, json.dumps(sent).encode())
        yield block
    if len(sent) < len(earlier):
        raise _other_sizes()
    if len(sent) == 1 and sent[0]:  # If its one block is lost, a replay replaces all of the task's output.
        note(key, None)


def forget_replays(tasks: Collection[str]) -> None:
    """Deletes these tasks' notes, once their pass has ended."""
    for key in map(bytes.decode, internal_kv._internal_kv_list(_PREFIX, namespace=NOTES)):
        if key.removeprefix(_PREFIX) in tasks:
            note(key, None)


def _other_sizes() -> RuntimeError:
    return RuntimeError(
        "A task was run again after a fault, and its preprocessor or predictor gave other numbers of rows or "
        "bytes, so rows would be lost or repeated. Where chance decides those, draw from the global "
        "generators of random, NumPy or torch, which repeat in a replay."
    )
