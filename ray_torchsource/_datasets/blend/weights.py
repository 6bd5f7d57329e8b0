"""From a weight as users type it to a fraction."""

import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from numbers import Rational
from typing import Any


def exact_weights(
    weights: Any, paths: Sequence[str], *, allow_zero: bool, argument: str = "dataset_weights"
) -> list[Fraction]:
    if isinstance(weights, str | Mapping) or not isinstance(weights, Iterable):
        raise TypeError(f"{argument} must be a list of numbers, but got {reprlib.repr(weights)}.")
    values = list(weights)
    if len(values) != len(paths):
        raise ValueError(
            f"{argument} has {len(values)} weights for {len(paths)} sources ({_some(paths)}). "
            "Give one weight for each source."
        )
    exact = [_exact(value, path) for value, path in zip(values, paths, strict=True)]
    if not any(exact):
        raise ValueError(f"The weights of {_some(paths)} are all 0. Give at least one a positive weight.")
    if not allow_zero and not all(exact):
        raise ValueError(
            f"The weight of {paths[exact.index(Fraction(0))]} is 0, which nanotron's order can still draw. "
            'Leave the source out, or use order="lazy".'
        )
    return exact


def _exact(value: Any, path: str) -> Fraction:
    try:
        valid = not isinstance(value, bool) and 0 <= float(value) < math.inf
    except (TypeError, ValueError, OverflowError):
        valid = False
    if not valid:
        raise ValueError(
            f"The weight of {path} is {reprlib.repr(value)}, but a weight must be a finite number "
            "that is not negative, such as 0.3."
        )
    # A float stands for the decimal that was typed, so 0.9 : 0.1 is exactly 9 : 1.
    return Fraction(str(value) if isinstance(value, Rational) else repr(float(value)))


def _some(paths: Sequence[str]) -> str:
    return ", ".join(paths[:5]) + ", ..." * (len(paths) > 5)
