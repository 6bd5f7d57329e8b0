"""A model's outputs as columns: naming and checking them."""

import functools
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ray_torchsource._columns.types import LOSS
from ray_torchsource._core.tree import children, summary
from ray_torchsource._scoring.records import MOST_KEYS, with_the_same_keys

logger = logging.getLogger(__name__)

# Per column, an array with one entry per row, or a list of rows that may differ in shape.
Outputs = dict[str, Any]
_CACHES = ("past_key_values", "cache_params")  # Some models give them as tuples of tensors.


class OutputKinds:
    """Which outputs have an entry for each row, and which are one value for a whole batch, as a loss is.

    A batch of one row does not show that, since a `squeeze()` leaves one value there too. Such a value is
    taken as the row's, unless it is named `loss`. A caller that `settles_doubts` itself gets that one too.
    """

    def __init__(self, *, settles_doubts: bool = False) -> None:
        self.per_row: set[str] = set()
        self.per_batch: set[str] = set()
        self.doubtful: set[str] = set()
        self._settles_doubts = settles_doubts

    def is_squeezed(self, name: str) -> bool:
        """Whether one value, from a batch of one row, is taken as that row's."""
        if name in self.per_row or name in self.per_batch:
            return name in self.per_row
        self.doubtful.add(name)
        return self._settles_doubts or name != LOSS


def name_outputs(output: Any, *, kinds: OutputKinds | None = None, one_row: bool = False) -> Outputs:
    """Gives each part of a model's output its column name.

    With `one_row`, the parts get back the batch dimension that a `squeeze()` takes from a batch of one.
    `kinds` is what earlier batches have shown, and learns from this one.
    """
    if isinstance(output, list) and output and all(isinstance(row, Mapping) for row in output):
        return _per_row_columns(output)
    kinds = kinds or OutputKinds()
    columns: Outputs = {}
    others = {}
    is_unnamed = isinstance(output, list | tuple) or children(output) is None
    for name, value in _parts("predictions" if is_unnamed else "", output):
        if name in columns:
            raise ValueError(f"Two of the model's outputs would both be the column {name!r}. Rename one.")
        is_array = isinstance(value, torch.Tensor | np.ndarray)
        if name.endswith(_CACHES) or not (is_array or isinstance(value, list | np.number | int | float)):
            others[name] = type(value).__name__
        elif one_row and is_array and value.shape[:1] != (1,) and (value.ndim or kinds.is_squeezed(name)):
            columns[name] = value[None]
        elif one_row and not (is_array or isinstance(value, list)) and kinds.is_squeezed(name):
            columns[name] = [value]
        elif isinstance(value, list) or (is_array and value.ndim):
            columns[name] = with_the_same_keys(value) if isinstance(value, list) else value
            kinds.per_row.add(name)
            kinds.doubtful.discard(name)
        else:
            kinds.per_batch.add(name)
            warnings.warn(
                f"The output {name!r} is one value for a whole batch, so it is left out.", stacklevel=1
            )
    for name, kind in others.items():
        if not columns:
            raise ValueError(
                f"The model's output {name!r} is a {kind}, which cannot become a column. With "
                "postprocess or TorchPredictor.call_model, return tensors, alone or in a mapping, tuple "
                "or list."
            )
        _say_left_out(name, kind)
    if not columns:
        raise ValueError(
            f"The model returned {summary(output)}, which holds nothing with one entry per row. "
            "Keep the batch dimension: a squeeze() or a mean() may have removed it."
        )
    return columns


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not (isinstance(value, list) or name.endswith(_CACHES)) and (fields := children(value)) is not None:
        for key, field in fields:
            yield from _parts(f"{name}_{key}" if name else str(key), field)
    elif value is not None:
        yield name, value


@functools.cache
def _say_left_out(name: str, kind: str) -> None:
    logger.warning("The output %r is a %s, which cannot become a column, so it is left out.", name, kind)


def _per_row_columns(rows: list[Mapping[str, Any]]) -> Outputs:
    keys = dict.fromkeys(key for row in rows for key in row)
    if len(keys) > max(MOST_KEYS, len(rows[0])):
        raise ValueError(
            f"The model returned dicts with {len(keys):,} different keys in one batch, and each would be a "
            "column. Return the keys and the values of each row as two lists."
        )
    return {f"pred_{key}": with_the_same_keys([row.get(key) for row in rows]) for key in keys}


def check_rows(columns: Mapping[str, Any], rows: int) -> None:
    for name, column in columns.items():
        is_sized = hasattr(column, "__len__") and getattr(column, "ndim", None) != 0
        count = len(column) if is_sized else "no"
        if count != rows:
            raise ValueError(
                f"The model returned {count} rows in {name!r} for a batch of {rows}, so they cannot be "
                "matched to their inputs. It must return one row per input row, with the batch dimension "
                "first; return a list with one mapping per row where their sizes vary."
            )
