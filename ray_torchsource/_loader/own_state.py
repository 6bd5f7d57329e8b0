"""A sampler's or a dataset's own `state_dict`, as a part of the loader's."""

import copy
from collections.abc import Sequence
from typing import Any

from ray_torchsource._loader.text import as_text, from_text


def has_state(value: object) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))


def states_of(owners: Sequence[Any]) -> list[Any]:
    return [copy.deepcopy(owner.state_dict()) for owner in owners]


def load_states(owners: Sequence[Any], states: Sequence[Any]) -> None:
    if len(owners) != len(states):
        raise ValueError(
            f"This state holds the state_dict of {len(states)} sampler(s) or dataset(s), but the loader has "
            f"{len(owners)} that could load one. Set the loader up as it was then."
        )
    for owner, state in zip(owners, states, strict=True):
        owner.load_state_dict(copy.deepcopy(state))


def stored(value: Any) -> Any:
    """Text where that can hold the value. Anything else stays as it is, for the user's own way of saving."""
    return as_text(value) or [value]


def from_stored(field: Any) -> Any:
    return from_text(field) if isinstance(field, str) else field[0]
