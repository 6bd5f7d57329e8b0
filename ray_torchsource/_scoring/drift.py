"""How far `autocast` or int8 takes a job's rows from their exact outputs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from ray_torchsource._core.code import assigned_in_a_call
from ray_torchsource._core.torch_compat.models import has_forward_hooks
from ray_torchsource._core.tree import leaves
from ray_torchsource._scoring.outputs import Outputs

_LEAST_GAP = 32
_LIBRARIES = ("torch.", "torchvision.", "timm.", "transformers.", "sentence_transformers.")


class Gap(NamedTuple):
    """Between the two results for one output of one row.

    Args:
        column: The output's name.
        is_equal: Whether all but its floats are the same, such as a label, a text or the count of boxes.
        difference: The largest between two of its floats. None if it has none that can be compared.
        cosine: Of its floats as one vector. None unless it has several.
    """

    column: str
    is_equal: bool
    difference: float | None = None
    cosine: float | None = None


class Schedule:
    """Picks batches from all through data of unknown length: 17 among 4,000 rows, and 36 among a million."""

    def __init__(self) -> None:
        self._rows = 0
        self._next = 0

    def picks(self, rows: int) -> bool:
        """Whether a row of the next batch, which has so many, is to be compared."""
        is_due = self._rows >= self._next
        if is_due:
            self._next = self._rows + max(_LEAST_GAP, self._rows // 3)
        self._rows += rows
        return is_due


def notices_a_call(modules: list[nn.Module]) -> bool:
    """Whether the model has hooks or state of the user's, so that one more call could change later rows."""
    for layer in (layer for module in modules for layer in module.modules()):
        is_the_users = not type(layer).__module__.startswith(_LIBRARIES)
        if has_forward_hooks(layer) or (is_the_users and assigned_in_a_call(type(layer))):
            return True
    return False


def gaps_between(quick: Outputs, exact: Outputs) -> Iterator[Gap]:
    """For the outputs of a batch of one row."""
    for column in (column for column in exact if column in quick):
        floats, others = _floats_and_others(quick[column][0])
        exact_floats, exact_others = _floats_and_others(exact[column][0])
        is_equal = others == exact_others and len(floats) == len(exact_floats)
        if len(floats) != len(exact_floats) or not len(floats):
            yield Gap(column, is_equal)
            continue
        is_finite = np.isfinite(floats) & np.isfinite(exact_floats)
        is_equal &= np.array_equal(floats[~is_finite], exact_floats[~is_finite], equal_nan=True)
        floats = floats[is_finite]
        exact_floats = exact_floats[is_finite]
        difference = float(np.abs(floats - exact_floats).max(initial=0))
        norms = float(np.linalg.norm(floats) * np.linalg.norm(exact_floats))
        has_an_angle = len(floats) > 1 and 0 < norms < math.inf
        yield Gap(
            column, is_equal, difference, float(floats @ exact_floats) / norms if has_an_angle else None
        )


def _floats_and_others(value: Any) -> tuple[np.ndarray, list[Any]]:
    floats = [np.empty(0)]
    others = []
    for leaf in leaves(value):
        array = np.asarray(leaf)
        if array.dtype.kind == "f":
            floats.append(array.ravel())
        else:
            others.append(array.tolist())
    return np.concatenate(floats), others


def summarized(gaps: Iterable[Gap]) -> dict[str, dict[str, float]]:
    """By column, as `Report.drift` has them."""
    by_column = defaultdict(list)
    for gap in gaps:
        by_column[gap.column].append(gap)
    return {column: _figures(own) for column, own in by_column.items()}


def _figures(gaps: list[Gap]) -> dict[str, float]:
    figures: dict[str, float] = {"rows": len(gaps), "unequal_rows": sum(not gap.is_equal for gap in gaps)}
    if differences := [gap.difference for gap in gaps if gap.difference is not None]:
        figures["largest_difference"] = max(differences)
    if cosines := [gap.cosine for gap in gaps if gap.cosine is not None]:
        figures["mean_cosine"] = sum(cosines) / len(cosines)
        figures["least_cosine"] = min(cosines)
    return figures
