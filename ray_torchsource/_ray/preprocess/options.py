"""A preprocessor's batch size and resources, and the checks of each."""

from dataclasses import dataclass, replace
from typing import Literal

from ray_torchsource._core.checks import whole_number

DEFAULT_BATCH_SIZE = 256

BatchSize = int | Literal["block"]
Concurrency = int | tuple[int, int]


def checked_size(name: str, size: object) -> BatchSize | None:
    """Returns `size`, or raises an error that names the argument."""
    if size is None:
        return None
    if not isinstance(size, str):
        return whole_number(name, size)
    if size != "block":
        raise ValueError(f"{name} must be a number of rows, or 'block' for a whole block, but got {size!r}.")
    return "block"


def checked_concurrency(concurrency: object) -> Concurrency | None:
    if concurrency is None:
        return None
    if not isinstance(concurrency, tuple | list):
        return whole_number("concurrency", concurrency)
    if len(concurrency) != 2:
        raise ValueError(f"concurrency must be a number or a pair (least, most), but got {concurrency!r}.")
    least = whole_number("The first number of concurrency", concurrency[0])
    return least, whole_number("The second number of concurrency", concurrency[1], minimum=least)


@dataclass(frozen=True)
class Resources:
    """What a stage asks of Ray. None leaves a choice to the enclosing chain, and then to Ray."""

    num_cpus: float | None = None
    num_gpus: float | None = None
    memory: float | None = None
    concurrency: Concurrency | None = None

    def __bool__(self) -> bool:
        return any(value is not None for value in vars(self).values())

    def over(self, other: "Resources") -> "Resources":
        """These resources, with the gaps filled from `other`."""
        return replace(other, **{name: value for name, value in vars(self).items() if value is not None})
