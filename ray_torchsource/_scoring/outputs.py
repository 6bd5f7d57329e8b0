"""A model's outputs as columns: naming, checking, joining and comparing them."""

import functools
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ray_torchsource._columns.tensors import as_array
from ray_torchsource._core.tree import children, leaves, summary

logger = logging.getLogger(__name__)

# Per column, an array with one entry per row, or a list of rows that may differ in shape.
Outputs = dict[str, Any]
_CACHES = ("past_key_values", "cache_params")  # Some models give them as tuples of tensors.


def name_outputs(output: Any, *, left_out: set[str] | None = None, one_row: bool = False) -> Outputs:
    """Gives each part of a model's output its column name.

    `left_out` gathers the parts that are one value for a whole batch, as a loss is. With `one_row`, the
    others get back the batch dimension, which a `squeeze()` takes from a batch of one.
    """
    if isinstance(output, list) and output and all(isinstance(row, Mapping) for row in output):
        return _per_row_columns(output)
    columns: Outputs = {}
    left_out, others = set() if left_out is None else left_out, {}
    is_unnamed = isinstance(output, list | tuple) or children(output) is None
    for name, value in _parts("predictions" if is_unnamed else "", output):
        if name in columns:
            raise ValueError(f"Two of the model's outputs would both be the column {name!r}. Rename one.")
        is_array = isinstance(value, torch.Tensor | np.ndarray)
        if one_row and is_array and value.shape[:1] != (1,) and name not in left_out and "loss" not in name:
            columns[name] = value[None]
        elif name.endswith(_CACHES) or not (is_array or isinstance(value, list | np.number | int | float)):
            others[name] = type(value).__name__
        elif isinstance(value, list) or (is_array and value.ndim):
            columns[name] = value
        else:
            left_out.add(name)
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
    for row in rows:
        if row.keys() != rows[0].keys():
            raise ValueError(
                f"The model returned the keys {list(rows[0])} for one row and {list(row)} for another. "
                "Every row needs the same keys."
            )
    return {f"pred_{key}": [row[key] for row in rows] for key in rows[0]}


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


def join_outputs(parts: Sequence[Outputs]) -> Outputs:
    """The outputs of several batches as those of one. Rows that differ in shape become a list."""
    if other := next((part for part in parts if part.keys() != parts[0].keys()), None):
        raise ValueError(
            f"The model gave the outputs {list(parts[0])} for one batch and {list(other)} for another. "
            "Every batch needs the same ones."
        )
    return {name: _joined([part[name] for part in parts]) for name in parts[0]}


def _joined(columns: list[Any]) -> Any:
    if len(columns) == 1:
        return columns[0]
    if any(isinstance(c, list) for c in columns) or len({(c.dtype, c.shape[1:]) for c in columns}) > 1:
        return [row for column in columns for row in column]
    return torch.cat(columns) if isinstance(columns[0], torch.Tensor) else np.concatenate(columns)


def agree(one: Outputs, other: Outputs, tolerance: float) -> bool:
    """Whether the shapes are equal, and each number is within `tolerance` of its array's largest."""
    ones, others = list(leaves(one)), list(leaves(other))
    return len(ones) == len(others) and all(
        _close(a, b, tolerance) for a, b in zip(ones, others, strict=True)
    )


def _close(one: Any, other: Any, tolerance: float) -> bool:
    a, b = (as_array(v) if isinstance(v, torch.Tensor) else np.asarray(v) for v in (one, other))
    if a.shape != b.shape or a.dtype.kind not in "fc":
        return np.array_equal(a, b)
    return np.allclose(a, b, 0, tolerance * np.abs(a[np.isfinite(a)]).max(initial=0), equal_nan=True)


def has_floats(outputs: Outputs) -> bool:
    return any(np.asarray(leaf).dtype.kind == "f" for leaf in leaves(outputs))
