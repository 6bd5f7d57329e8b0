"""Timing several sides of one job against each other."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    """One line of the results. `target` is the least `value` wanted, or the most with `at_most`."""

    workload: str
    value: float
    unit: str = "x"
    target: float | None = None
    at_most: bool = False
    detail: str = ""

    @property
    def missed(self) -> bool:
        if self.target is None:
            return False
        return self.value > self.target if self.at_most else self.value < self.target


def race(
    sides: Mapping[str, Callable[[], Any]],
    *,
    passes: int = 3,
    warm: int = 1,
    same: Callable[[Any, Any], bool] = lambda a, b: a == b,
) -> dict[str, float]:
    """Returns each side's median seconds. Each side returns a summary of its output, and all must agree.

    The sides take turns, in an order that flips each pass, since a machine's speed drifts. The first
    `warm` passes are not timed.
    """
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    outputs = []
    for number in range(-warm, passes):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            outputs.append(sides[name]())
            if number >= 0:
                seconds[name].append(time.perf_counter() - start)
            if not same(outputs[0], outputs[-1]):
                raise AssertionError(f"{name} gave {outputs[-1]!r}, but the first side gave {outputs[0]!r}.")
    for name, times in seconds.items():
        print(f"{name}: {min(times):.3f} s to {max(times):.3f} s in {passes} passes", file=sys.stderr)
    return {name: statistics.median(times) for name, times in seconds.items()}
