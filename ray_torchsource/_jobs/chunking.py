"""Calling `expand`: the chunks of one sample, each with random draws that follow the sample's key."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import Generators, RandomStream, all_generators, in_turn, seed_all
from ray_torchsource._core.tree import copied
from ray_torchsource._jobs.settings import Expand
from ray_torchsource._reading.lazy_images import with_images_loaded
from ray_torchsource._reading.options import EXPAND_DRAWS, ReadOptions
from ray_torchsource._reading.samples import Failure
from ray_torchsource._store.entries import Entries
from ray_torchsource._store.keys import digests_of


class Chunker:
    """Makes samples' chunks.

    Args:
        own, users: The dataset's built-in `expand` and the user's, which gets each chunk of the first.
        options: The job's.
        by_stamp: The draws follow a sample's stamp, since a worker cannot know its key.
    """

    def __init__(
        self, own: Expand | None, users: Expand | None, options: ReadOptions, *, by_stamp: bool
    ) -> None:
        self._own = own
        self._users = users
        self._seed = mix(options.seed or 0, options.epoch or 0, EXPAND_DRAWS)
        self._by_stamp = by_stamp

    @cached_property
    def _generators(self) -> Generators:
        return all_generators(self._users)

    def seeds(self, entries: Entries) -> list[int]:
        """For each sample, what `chunks` takes."""
        numbers = entries.stamps if self._by_stamp else digests_of(entries.keys)[:, 0]
        return [mix(self._seed, number) for number in numbers.tolist()]

    def chunks(self, sample: Any, seed: int) -> Iterator[Any]:
        """A sample's chunks. If the expansion raises, the last is a `Failure`.

        It seeds the global generators, so take each chunk inside one `RandomStream`.
        """
        try:
            if self._users is not None:
                seed_all(seed, self._generators)
            for part in [sample] if self._own is None else self._own(sample):
                yield from [part] if self._users is None else _users_chunks(self._users(part))
        except Exception as error:
            yield Failure(error, in_conversion=True)

    def pick(self, entries: Entries, samples: Sequence[Any], wanted: list[list[int]]) -> list[dict[int, Any]]:
        """For each sample, those of its `wanted` chunks that it has, by their numbers, and any `Failure`."""
        picked = []
        with in_turn(), RandomStream(0):
            for sample, seed, numbers in zip(samples, self.seeds(entries), wanted, strict=True):
                chunks = enumerate(islice(self.chunks(sample, seed), max(numbers) + 1))
                picked.append({n: chunk for n, chunk in chunks if n in numbers or isinstance(chunk, Failure)})
        return picked


def _users_chunks(returned: Any) -> Iterator[Any]:
    """Each is a copy, since a loop may well yield one dict or one buffer again and again."""
    is_iterable = isinstance(returned, Iterable) or hasattr(returned, "__getitem__")
    if not is_iterable or isinstance(returned, Mapping | str | bytes):
        raise TypeError(
            f"expand must yield samples or return a list of them, but it returned {reprlib.repr(returned)}."
        )
    for chunk in returned:
        loaded = with_images_loaded(chunk)
        if isinstance(loaded, Failure):
            raise loaded.error
        yield copied(loaded)
