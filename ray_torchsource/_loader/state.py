"""A loader's saved state: where it stands, and in what data."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from ray_torchsource._core.checks import whole_number

VERSION = 1
UNKNOWN = -1
# How many samples of a sequence stand for it.
HEAD = 8


class Order(IntEnum):
    """What decides the order of an epoch. The numbers are stored."""

    SEQUENTIAL = 0
    SHUFFLED = 1
    SAMPLER = 2
    BATCH_SAMPLER = 3
    STREAM = 4


@dataclass(frozen=True)
class Place:
    """`position` counts samples of all ranks, or steps where each rank has a sequence of its own.

    `first` is the digest of the epoch's first samples, or 0 where there is none to compare.
    """

    epoch: int = 0
    position: int = 0
    first: int = 0


def dump(place: Place, data: Mapping[str, int], layout: Mapping[str, int]) -> dict[str, int]:
    return {"version": VERSION, **vars(place), **data, **layout}


def load(state: Any, data: Mapping[str, int], layout: Mapping[str, int]) -> Place:
    """`data` must always match the state, and `layout` when the state lies inside an epoch."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"A loader's state is the dict that state_dict() gave, but got {type(state).__name__}."
        )
    if (version := _field(state, "version")) > VERSION:
        raise ValueError(
            f"This loader state has version {version}, but this ray-torchsource reads up to version "
            f"{VERSION}. Upgrade ray-torchsource."
        )
    place = Place(*(_field(state, name) for name in ("epoch", "position", "first")))
    if differences := _differences(state, data):
        raise ValueError(
            f"This state was saved from other data or another order: {differences}. Set the loader up as it "
            f"was then, or call set_epoch({place.epoch}) to begin that epoch anew."
        )
    if place.position and (differences := _differences(state, layout)):
        raise ValueError(
            f"This data resumes in mid-epoch only as it was divided then: {differences}. Use the saved "
            f"numbers, or call set_epoch({place.epoch}) to begin that epoch anew."
        )
    return place


def check_replay(place: Place, first: int) -> None:
    """Refuses to resume at `place` if the epoch now begins with other samples."""
    if place.position and place.first and first and first != place.first:
        raise ValueError(
            f"Epoch {place.epoch} begins with other samples than when this state was saved, so resuming "
            "could repeat or miss some. The data has changed, or it draws from a generator that the loader "
            "does not seed. If the order is the same and only values differ, as with such an augmentation, "
            'set state["first"] = 0 before loading.'
        )


def _field(state: Mapping[str, Any], name: str) -> int:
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
    return "unknown" if value in (None, UNKNOWN) else str(value)
