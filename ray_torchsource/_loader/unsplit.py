"""Telling whether a stream that shards itself by worker takes a share by rank too."""

import copy
import time
from itertools import islice, takewhile
from typing import Any, NamedTuple

import torch.distributed as dist

from ray_torchsource._core.fingerprint import checksum
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._core.torch_compat.workers import iterate_with
from ray_torchsource._datasets.streams import Shard, read_shard
from ray_torchsource._loader.contents import is_opaque, settings
from ray_torchsource._loader.state import HEAD

_MOST_SAMPLES = 256
_MOST_SECONDS = 2.0


class Unsplit(NamedTuple):
    """How the whole stream begins on one rank."""

    head: int  # 0 where it does not repeat, or shows nothing.
    samples: frozenset[int]  # Empty unless most of them come again, in any order.
    settings: int
    asks_rank: bool


def look_unsplit(dataset: Any, seed: int) -> Unsplit:
    attributes, asked, get_rank = settings(dataset), [], dist.get_rank

    def spy(*arguments: Any, **options: Any) -> int:
        asked.append(True)
        return get_rank(*arguments, **options)

    def begin(count: int) -> list[int]:
        deadline = time.monotonic() + _MOST_SECONDS
        # A copy keeps the files that it opens.
        with RandomStream(seed):
            lazily = (
                s for _ in [0] for s in read_shard(copy.copy(dataset), Shard(0, 1, seed), "worker_info")
            )
            samples = islice(iterate_with(lazily, dist, "get_rank", spy), count)
            if is_opaque(head := list(islice(samples, HEAD))):
                return []
            return [
                *map(checksum, head),
                *map(checksum, takewhile(lambda _: time.monotonic() < deadline, samples)),
            ]

    # Twice, since a start that does not repeat proves nothing.
    if (head := begin(HEAD)) and head == begin(HEAD):
        return Unsplit(checksum(head) + 1, frozenset(), attributes, bool(asked))
    one, other = set(begin(_MOST_SAMPLES)), set(begin(_MOST_SAMPLES))
    samples = one | other if 2 * len(one & other) > len(one) else ()
    return Unsplit(0, frozenset(samples), attributes, bool(asked))


def check_unsplit(name: str, looks: list[Unsplit]) -> None:
    """Goes by the best evidence that all ranks have."""
    if all(look.head for look in looks):
        differs = len({look.head for look in looks}) > 1
    elif all(look.samples for look in looks):
        differs = any(4 * len(look.samples & looks[0].samples) < len(look.samples) for look in looks)
    else:
        differs = len({look.settings for look in looks}) > 1 or any(look.asks_rank for look in looks)
    if differs:
        raise ValueError(
            f'{name} differs from rank to rank, and sharding="worker_info" would split it again and lose '
            'samples. If it shards itself by rank too, pass sharding="none". Otherwise build it alike on '
            "all ranks."
        )
