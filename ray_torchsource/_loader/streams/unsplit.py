"""Refusing a stream under `sharding="worker_info"` that is not the same on all ranks.

Such a stream would be split twice, which none of its readers can see. A stream may hand out each sample
once, as a queue does, so samples are looked at only where that cannot lose any in silence.

The user's code is searched for the rank because samples alone cannot tell. Ranks that each drain their own
partitions of a queue give disjoint samples, just as ranks that split twice do, and a look would use those up.
And no two ranks run a filter on the same row once we have dealt out the sources. The search only picks the
more careful way of reading, and it is a comparison of samples that refuses.
"""

import functools
import inspect
import os
import time
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from types import CodeType, FunctionType
from typing import Any

from ray_torchsource._core.code import with_inner
from ray_torchsource._core.held import attributes_of, held, is_users_file
from ray_torchsource._core.seeding import RandomStream, generators_restored
from ray_torchsource._reading.sameness.contents import shared_settings, twin_of
from ray_torchsource._reading.sameness.sample_digests import digest, fields_of
from ray_torchsource._reading.streams import Shard, read_shard

_MOST_SAMPLES = 256
_MOST_SECONDS = 2.0
_RANK_WORDS = frozenset(
    {"get_rank", "RANK", "SLURM_PROCID", "process_index", "get_world_rank", "global_rank"}
)


def check(dataset: Any, seed: int, gather: Callable[[Any], list[Any]], *, may_look: bool) -> None:
    """`may_look` says that the stream divides itself by the number of workers, as no queue does."""
    name = type(dataset).__name__
    lists, attributes, knows = zip(
        *gather((listings(dataset), shared_settings(dataset), _names_a_rank(dataset))), strict=True
    )
    for theirs in lists:
        for path in theirs.keys() & lists[0].keys():
            (order, members), (first_order, first_members) = theirs[path], lists[0][path]
            if may_look and members == first_members and order != first_order:
                raise ValueError(
                    f"The list dataset{path} of {name} has another order on one rank than on another, so "
                    "their shares would overlap. Sort it, as with sorted(glob(...))."
                )
    if not may_look or (len(set(attributes)) == 1 and not any(knows)):
        return
    # If the ranks' samples overlap, the stream can be read again and none is lost. If not, all ranks stop.
    looks = gather(_first_samples(dataset, seed))
    if not all(_overlap(looks[0], theirs) for theirs in looks):
        raise ValueError(
            f'{name} differs from rank to rank, and sharding="worker_info" would split it again and lose '
            'samples. If it shards itself by rank too, pass sharding="none". Otherwise build it alike on '
            "all ranks."
        )


def listings(dataset: object) -> dict[str, tuple[int, int]]:
    """For each list of names or numbers that a stream holds, a digest of it, and one of it when sorted."""
    found = {}
    for path, value, _ in held(dataset):
        if type(value) in (list, tuple) and value and isinstance(value[0], str | os.PathLike | int):
            names = without_root([str(entry) for entry in value])
            found[path] = digest(names), digest(sorted(names))
    return found


def without_root(names: list[str]) -> list[str]:
    """Each host may keep the same files in another folder."""
    root = os.path.commonprefix(names).rpartition("/")[0]  # noqa: RUF071 (they may be URLs)
    return [name[len(root) :] for name in names]


def _first_samples(dataset: Any, seed: int) -> list[set[int]]:
    """The digests of each field of the whole stream's first samples."""
    deadline = time.monotonic() + _MOST_SECONDS
    fields: dict[int, set[int]] = {}
    with RandomStream(seed), generators_restored(dataset):
        samples = islice(read_shard(twin_of(dataset), Shard(0, 1, seed), "worker_info"), _MOST_SAMPLES)
        for sample in takewhile(lambda _: not fields or time.monotonic() < deadline, samples):
            for number, value in enumerate(fields_of(sample)):
                fields.setdefault(number, set()).add(digest(value))
    return list(fields.values())


def _overlap(ours: list[set[int]], theirs: list[set[int]]) -> bool:
    """Goes by the fields with the most different values, since any two shares have the same labels."""
    most = max(map(len, ours), default=0)
    pairs = [(one, other) for one, other in zip(ours, theirs, strict=False) if len(one) == most]
    return not most or any(4 * len(one & other) >= min(len(one), len(other)) for one, other in pairs)


def may_split_by_rank(code: object, rank: int, gather: Callable[[Any], list[Any]]) -> bool:
    """Whether the user's functions in `code` ask for the rank, or hold a number that is each rank's own."""
    asks, numbers = zip(*gather((_names_a_rank(code), _places_of(rank, code))), strict=True)
    return any(asks) or (len(numbers) > 1 and bool(set.intersection(*numbers)))


def _places_of(number: int, code: object) -> set[str]:
    places = set()
    named = set(_users_words(code))
    for path, value, _ in held(code):
        found: dict[Any, Any] = value if type(value) is dict else {}
        if type(value) is FunctionType and is_users_file(value.__code__.co_filename):
            variables = inspect.getclosurevars(value)
            found = {**variables.nonlocals, **variables.globals, **dict(enumerate(value.__defaults__ or ()))}
        elif isinstance(value, functools.partial):
            found = {**value.keywords, **dict(enumerate(value.args))}
        elif callable(value) and not isinstance(value, type):
            found = getattr(value, "__dict__", {})
        elif not isinstance(value, dict):  # Such as `args`, which holds the rank whether or not it is used.
            found = {name: each for name, each in (attributes_of(value) or {}).items() if name in named}
        places |= {f"{path}.{name}" for name, each in found.items() if type(each) is int and each == number}
    return places


def _names_a_rank(dataset: object) -> bool:
    return not _RANK_WORDS.isdisjoint(_users_words(dataset))


def _users_words(root: object) -> Iterator[str]:
    """The names and texts in the user's functions that `root` holds."""
    for _, value, _ in held(root):
        if type(value) is FunctionType and is_users_file(value.__code__.co_filename):
            yield from _words(value.__code__)


def _words(code: CodeType) -> Iterator[str]:
    for inner in with_inner(code):
        yield from inner.co_names
        yield from (constant for constant in inner.co_consts if type(constant) is str)
