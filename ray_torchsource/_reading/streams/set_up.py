"""A stream's set-up: all that it runs up to its first sample.

Shards that each shuffle a list of files and take their share must shuffle alike, so the set-up draws the
same numbers in every shard. Noise and augmentation must differ, so each shard gets its own numbers after it.
"""

from collections.abc import Callable
from contextlib import ExitStack

from ray_torchsource._core.seeding import Generators
from ray_torchsource._core.torch_compat.generators import seeding_noted


class SetUp(ExitStack):
    """Learns which of `generators` a stream seeds. Open the stream and take one sample inside `with`."""

    def __init__(self, generators: Generators) -> None:
        super().__init__()
        self._generators = generators
        self._seedings = {
            name: self.enter_context(seeding_noted(generator.source))
            for name, generator in generators.items()
        }

    def seed_the_rest(self, sample_seed: Callable[[str], int]) -> None:
        """After `with`: gives each generator its `sample_seed`, unless the stream has seeded it.

        Such a stream may count on all its later draws, as a filter that holds out rows does.
        """
        for name, generator in self._generators.items():
            if not self._seedings[name].is_seeded:
                generator.seed(sample_seed(name))
