"""Digests of a shard's first samples, taken as they go by on their way to the user."""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from ray_torchsource._columns.tensors import is_image_class
from ray_torchsource._core.consuming import ConsumptionWatch
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import DrawWatch, Generators
from ray_torchsource._core.tree import children, is_dense, tensor_bytes
from ray_torchsource._reading.sameness.overlaps import HEAD_SAMPLES, Beginning

_MAX_DEPTH = 4
_MAX_FIELDS = 64
_MAX_ELEMENTS = 2**16
_UNSEEN = 0
# Where the digest of a shard's first sample is noted, these say that it has none.
NOT_BEGUN, BEGUN, EMPTY = range(3)


class Earlier(NamedTuple):
    """An attempt to read a shard, by a worker that has died.

    Args:
        first: What it noted of the shard's first sample. `NOT_BEGUN` if there was no such attempt.
        build_may_consume: It may have taken samples for good as it built the shard.
    """

    first: int
    build_may_consume: bool


class WatchedShard:
    """A shard's `samples`, and what those that have been taken so far show.

    Args:
        samples: The shard.
        index: Its index.
        unknown: The generators of which no look has shown what their draws do.
        is_compared: Its beginning is to be compared with those of the other shards.
        earlier: What is known of an earlier attempt to read it.
    """

    def __init__(
        self,
        samples: Iterator[Any],
        index: int,
        unknown: Generators,
        *,
        is_compared: bool,
        earlier: Earlier,
    ) -> None:
        self.first = BEGUN
        self._index = index
        self._unknown = unknown
        self._earlier_first = earlier.first
        self._may_consume = earlier.build_may_consume
        self._beginning: Beginning | None = None
        head = self._first_noted(samples)
        self.samples = chain(self._digested(chain(head, samples)) if is_compared else head, samples)

    @property
    def has_lost_samples(self) -> bool:
        """Whether the earlier attempt may have taken samples for good, as from a queue."""
        return self._may_consume and self.first != self._earlier_first

    def take_beginning(self) -> Beginning | None:
        """Gives it once, when enough samples have gone by or the shard has ended."""
        beginning = self._beginning
        self._beginning = None
        return beginning

    def _first_noted(self, samples: Iterator[Any]) -> Iterator[Any]:
        watch = ConsumptionWatch(stops=False)
        with nullcontext() if self._earlier_first == NOT_BEGUN else watch:
            taken = list(islice(samples, 1))
        self._may_consume |= watch.step is not None
        self.first = sample_digest(taken[0]) if taken else EMPTY
        yield from taken

    def _digested(self, samples: Iterator[Any]) -> Iterator[Any]:
        digests: list[tuple[int, ...]] = []
        watch = DrawWatch({})
        for sample in islice(samples, HEAD_SAMPLES):
            # What cannot be seen may well differ, so it equals nothing in another shard.
            unseen = mix(self._index, len(digests))
            digests.append(tuple(digest or unseen for digest in _field_digests(sample, _MAX_DEPTH)))
            if len(digests) == 1:
                watch = DrawWatch(self._unknown)
            yield sample
        self._beginning = Beginning(self._index, tuple(digests), has_noise=bool(watch.drawn()))


def sample_digest(sample: Any) -> int:
    """A digest of what can be seen of a sample without changing it. It fits a signed 64-bit integer."""
    return EMPTY + 1 + xxh3_64_intdigest(ascii(_field_digests(sample, _MAX_DEPTH)).encode()) // 4


def lost_samples(name: str, shard: int) -> RuntimeError:
    return RuntimeError(
        f"A worker died while it read shard {shard} of {name}, and a second reading gives other samples, so "
        "rows would be lost or repeated. If they come off a queue, put back those that have not arrived. "
        "Otherwise make the stream give the same samples each time."
    )


def _field_digests(value: Any, depth: int) -> list[int]:
    fields = children(value)
    if fields is None or not depth:
        return [_digest(value)]
    if isinstance(value, list | tuple) and len(value) > _MAX_FIELDS:  # Such as tokens.
        is_plain = isinstance(value[0], str | int | float)
        return [_digest(ascii(value)) if is_plain else _UNSEEN]
    ordered = sorted(fields, key=lambda field: str(field[0]))  # Keys may have come out of a set.
    return [digest for _, child in ordered for digest in _field_digests(child, depth - 1)]


def _digest(value: Any) -> int:
    if isinstance(value, bytes):
        return xxh3_64_intdigest(value)
    if isinstance(value, str | int | float | None | np.generic | os.PathLike):
        return xxh3_64_intdigest(str(value).encode(errors="surrogatepass"))
    if is_dense(value):
        thinned = value.detach().reshape(-1)[:: value.numel() // _MAX_ELEMENTS + 1]
        return xxh3_64_intdigest(tensor_bytes(thinned).data)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return xxh3_64_intdigest(np.asarray(value).flat[:: value.size // _MAX_ELEMENTS + 1].tobytes())
    # Decoding an image here would hide its error from the read.
    if is_image_class(type(value)) and not getattr(value, "tile", None):
        return xxh3_64_intdigest(value.tobytes())
    return _UNSEEN
