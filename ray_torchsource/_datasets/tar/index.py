"""A shard's index: the stored format that says where each sample lies.

Version 1 has these parts, with every number in 8 bytes, the least significant first:

    "rtstarix"
    three numbers         the version, the count of samples n, and the count of links that were left out
    the body's digest     XXH3-64 of the starts and all that follows them
    the header's digest   XXH3-64 of the 40 bytes before it
    n starts, n stops     each sample's bytes in the shard, with its members' headers
    n + 1 offsets         of each sample's name in the text
    the text              UTF-8
"""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ray_torchsource._datasets.files.keys import key_of
from ray_torchsource._datasets.tar.scanning import Scan

VERSION = 1
_MAGIC = b"rtstarix"
_FIELDS = struct.Struct("<8s4Q")
_HEADER_BYTES = _FIELDS.size + 8
_NUMBER = np.dtype("<i8")


class Summary(NamedTuple):
    """What an index's header says."""

    samples: int
    links: int
    digest: int


class Index(NamedTuple):
    """Views of an index file. It is mapped, so all processes of a machine share its memory."""

    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    names: pa.Array


def encoded(scan: Scan) -> tuple[Summary, bytes]:
    """A shard's index: what its header says, and the whole file."""
    names = [key_of(name).encode() for name in scan.names]
    offsets = np.cumsum([0, *map(len, names)])
    numbers = [np.asarray(part, _NUMBER).tobytes() for part in (scan.starts, scan.stops, offsets)]
    body = b"".join(numbers + names)
    summary = Summary(len(names), scan.links, xxh3_64_intdigest(body))
    return summary, _header(summary) + body


def read_summary(path: Path) -> Summary | None:
    """Reads only the header. None if the file is missing, or has no valid header of this version."""
    try:
        with path.open("rb", buffering=0) as file:
            return _summary_of(file.read(_HEADER_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return None


def map_index(path: Path) -> tuple[Summary, Index] | None:
    """None if the file is missing or damaged."""
    try:
        # Unlike Python's maps, Arrow's hold no file descriptor once they are closed.
        with pa.memory_map(bytes(path)) as file:
            content = file.read_buffer()
    except FileNotFoundError:
        return None
    summary = _summary_of(content[:_HEADER_BYTES].to_pybytes())
    if summary is None:
        return None
    body = content.slice(_HEADER_BYTES)
    count = summary.samples
    text_start = (3 * count + 1) * _NUMBER.itemsize
    if xxh3_64_intdigest(body) != summary.digest:
        return None
    numbers = np.frombuffer(body, _NUMBER, 2 * count)
    offsets = body.slice(numbers.nbytes, text_start - numbers.nbytes)
    names = pa.LargeStringArray.from_buffers(count, offsets, body.slice(text_start))
    return summary, Index(numbers[:count], numbers[count:], names)


def _header(summary: Summary) -> bytes:
    """It has a digest of its own, since a dataset's length comes from the headers alone."""
    fields = _FIELDS.pack(_MAGIC, VERSION, *summary)
    return fields + xxh3_64_intdigest(fields).to_bytes(8, "little")


def _summary_of(header: bytes) -> Summary | None:
    if len(header) < _HEADER_BYTES:
        return None
    _, _, *numbers = _FIELDS.unpack_from(header)
    summary = Summary(*numbers)
    if header != _header(summary):
        return None
    return summary
