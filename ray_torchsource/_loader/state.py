"""A loader's saved state: where it stands, and in what data."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from ray_torchsource._core.checks import whole_number

VERSION = 4
# Version 2 was never released.
RELEASED_VERSIONS = (1, 3, VERSION)
UNKNOWN = -1
# How many samples of a sequence stand for it.
HEAD = 8
WAIVER = "If the order is the same and only a transform has changed, pass verify=False to load_state_dict."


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
    # The version of the state under which the epoch began. It is dealt as that version did.
    rules: int = VERSION

    @property
    def begun(self) -> bool:
        return bool(self.position or self.extra)


@dataclass(frozen=True)
class Saved:
    """A state that has been read. With `verify`, the data is compared with the digests in `fields`."""

    fields: Mapping[str, Any]
    place: Place
    seed: int
    verify: bool


def read(state: Any, *, verify: bool) -> Saved:
    """Checks the fields that every state has."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"A loader's state is the dict that state_dict() gave, but got {type(state).__name__}."
        )
    version = field(state, "version")
    if version > VERSION:
        raise ValueError(
            f"This loader state has version {version}, but this ray-torchsource reads up to version "
            f"{VERSION}. Upgrade ray-torchsource."
        )
    if version == 1:
        state = {**state, "extra": 0, "errors": 0, "rules": 1}
    numbers = {name: field(state, name) for name in vars(Place())}
    for number in version, numbers["rules"]:
        if number not in RELEASED_VERSIONS:
            raise ValueError(
                f"This loader state has version {number}, which no release has written. Call "
                f"set_epoch({numbers['epoch']}) to begin its epoch anew."
            )
    if not verify:
        numbers["first"] = 0
    return Saved(dict(state), Place(**numbers), field(state, "seed"), verify)


def check_data(saved: Saved, data: Mapping[str, int]) -> None:
    """Refuses a state in which any of these numbers was another."""
    if differences := _differences(saved.fields, data):
        raise other_data(saved.place, differences)


def other_data(place: Place, how: str, more: str = "") -> ValueError:
    return ValueError(
        f"This state was saved from other data or another order: {how}. Set the loader up as it was then, "
        f"or call set_epoch({place.epoch}) to begin that epoch anew. {more}".strip()
    )


def check_layout(saved: Saved, layout: Mapping[str, int]) -> None:
    """Refuses a state from mid-epoch in which any of these numbers was another."""
    if saved.place.begun and (differences := _differences(saved.fields, layout)):
        raise ValueError(
            f"This data resumes in mid-epoch only as it was divided then: {differences}. Use the saved "
            f"numbers, or call set_epoch({saved.place.epoch}) to begin that epoch anew."
        )


def check_replay(place: Place, first: int) -> None:
    """Refuses to resume at `place` if the epoch now begins with other samples."""
    if place.begun and place.first and first and first != place.first:
        raise other_samples(place.epoch, "begins with")


class OtherSamples(ValueError):
    """A resumed epoch turns out not to be the one that was saved."""


def other_samples(epoch: int, verb: str) -> OtherSamples:
    return OtherSamples(
        f"Epoch {epoch} {verb} other samples than when this state was saved, so resuming could repeat or "
        f"miss some. Use the data as it was then, or call set_epoch({epoch}) to begin that epoch anew. "
        f"{WAIVER}"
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
