"""A loader's saved state: where it stands, and in what data."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from ray_torchsource._core.checks import whole_number

VERSION = 3
UNKNOWN = -1
# How many samples of a sequence stand for it.
HEAD = 8
WAIVER = 'If the order is the same and only values differ, set state["first"] = 0 before loading.'


class Order(IntEnum):
    """What decides the order of an epoch. The numbers are stored."""

    SEQUENTIAL = 0
    SHUFFLED = 1
    SAMPLER = 2
    BATCH_SAMPLER = 3
    STREAM = 4
    PARQUET = 5


@dataclass(frozen=True)
class Place:
    """A point in an epoch. The names are stored."""

    epoch: int = 0
    # Samples of all ranks; or samples or steps of one, where each has a sequence of its own.
    position: int = 0
    # A digest of the epoch's first samples, or 0 where there is none to compare.
    first: int = 0
    # Steps since a rank first ran out. From then on, `position` stands still.
    extra: int = 0
    # Failed batches that the loop went on after.
    errors: int = 0
    # The version under which the epoch began. Under 1, datasets get no epoch or seed, and shares are padded.
    # Under 2, a ParquetDataset is a stream like any other.
    rules: int = VERSION

    @property
    def begun(self) -> bool:
        return bool(self.position or self.extra)


def read(state: Any) -> tuple[Place, int]:
    """Returns a state's place and seed."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"A loader's state is the dict that state_dict() gave, but got {type(state).__name__}."
        )
    if (version := field(state, "version")) > VERSION:
        raise ValueError(
            f"This loader state has version {version}, but this ray-torchsource reads up to version "
            f"{VERSION}. Upgrade ray-torchsource."
        )
    if version == 1:
        state = {**state, "extra": 0, "errors": 0, "rules": 1}
    return Place(**{name: field(state, name) for name in vars(Place())}), field(state, "seed")


def check_data(state: Mapping[str, Any], place: Place, data: Mapping[str, int]) -> None:
    if differences := _differences(state, data):
        raise other_data(place, differences)


def other_data(place: Place, how: str, more: str = "") -> ValueError:
    return ValueError(
        f"This state was saved from other data or another order: {how}. Set the loader up as it was then, "
        f"or call set_epoch({place.epoch}) to begin that epoch anew. {more}".strip()
    )


def check_layout(state: Mapping[str, Any], place: Place, layout: Mapping[str, int]) -> None:
    if place.begun and (differences := _differences(state, layout)):
        raise ValueError(
            f"This data resumes in mid-epoch only as it was divided then: {differences}. Use the saved "
            f"numbers, or call set_epoch({place.epoch}) to begin that epoch anew."
        )


def check_replay(place: Place, first: int) -> None:
    """Refuses to resume at `place` if the epoch now begins with other samples."""
    if place.begun and place.first and first and first != place.first:
        raise ValueError(
            f"Epoch {place.epoch} begins with other samples than when this state was saved, so resuming "
            "could repeat or miss some. The data has changed, or it draws from a generator that the loader "
            f"does not seed. {WAIVER}"
        )


def field(state: Mapping[str, Any], name: str) -> int:
    if name not in state:
        raise ValueError(f"This is not a state from Loader.state_dict(): it has no {name!r}.")
    return whole_number(f"The state's {name!r}", state[name], minimum=0)


def _differences(state: Mapping[str, Any], now: Mapping[str, int]) -> str:
    return "; ".join(
        f"{name} was {_show(name, state.get(name))} and is now {_show(name, value)}"
        for name, value in now.items()
        if state.get(name) != value
    )


def _show(name: str, value: Any) -> str:
    if name == "order" and value in list(Order):
        return Order(value).name.lower().replace("_", " ")
    if name == "auto" and value in (0, 1):
        return 'uneven="auto"' if value else "another uneven"
    return "unknown" if value in (None, UNKNOWN) else str(value)
