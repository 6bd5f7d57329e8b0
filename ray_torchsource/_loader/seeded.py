"""Making a batch under seeds of its own, apart from the training loop's random numbers."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

from ray_torchsource._loader.source import attempt
from ray_torchsource._reading.seeder import Seed, Seeder

T = TypeVar("T")


def seeder_of(*owners: object, by_part: bool = False) -> Seeder:
    """For the global generators and those that `owners` hold. Beside a training loop, it puts them back."""
    return Seeder(owners, puts_back=get_worker_info() is None, by_part=by_part)


def call_seeded(seeder: Seeder, function: Callable[[Any], T], argument: Any, number: int) -> T:
    """Calls `function(argument)` with the generators seeded from `number`."""

    def call(seed: Seed | None) -> T:
        if seed:
            seed(number)
        return function(argument)

    result, error = seeder.run(partial(attempt, call))
    if error is not None:
        raise error
    return result
