"""A stream under the rule for randomness: set-up draws agree in all shards, and a sample's own differ."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import Generators, seed_all
from ray_torchsource._datasets.kinds import is_map_style
from ray_torchsource._reading.streams.set_up import SetUp

# Not 0, so that it can be told from a seed that the stream sets itself.
_GENERATOR_FUNCTION_SEED = mix(0, 0)


@dataclass(frozen=True)
class Draws:
    """What planning saw a stream do with its generators, by their names."""

    per_sample: frozenset[str] = frozenset()  # Its first sample draws just as the second does: no set-up.
    deciding: frozenset[str] = frozenset()  # Later draws decide which samples come, so are set-up too.


def seeded_stream(
    dataset: Any,
    open_stream: Callable[[], Iterator[Any]],
    generators: Generators,
    draws: Draws,
    *,
    epoch_seed: int,
    sample_seed: Callable[[str], int],
) -> Iterator[Any]:
    """Seeds the generators as the samples are taken, so take them all inside one `RandomStream`.

    The set-up is all that runs up to the first sample. It is constant for a generator function, and follows
    `epoch_seed` in an `__iter__`, which is called for each epoch. Held generators enter it as built.
    """

    def parts() -> Iterator[Any]:
        seed = _GENERATOR_FUNCTION_SEED if isinstance(dataset, Iterator) else epoch_seed
        for_samples = {name: each for name, each in generators.items() if name not in draws.deciding}
        early = for_samples.keys() if is_map_style(dataset) else for_samples.keys() & draws.per_sample
        seed_all(seed)
        for name in early:
            generators[name].seed(sample_seed(name))
        with SetUp({name: each for name, each in for_samples.items() if name not in early}) as set_up:
            samples = open_stream()
            first = list(islice(samples, 1))
        set_up.seed_the_rest(sample_seed)
        yield first
        yield samples

    return chain.from_iterable(parts())
