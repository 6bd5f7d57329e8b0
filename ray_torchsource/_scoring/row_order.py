"""Which sample each row of a batch came from, whatever the `collate_fn` did with their order.

The evidence is what the function makes of each sample alone. Row i is sample i's if, in every field, it
holds that sample's own values, and beside them only padding. A field whose values depend on the whole
batch has to follow its samples when they are given in another order.
"""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from ray_torchsource._columns.tensors import as_array, is_image_class
from ray_torchsource._core.seeding import DrawWatch
from ray_torchsource._core.tree import children

Fields = dict[tuple[Any, ...], Any]  # By path: an array, a list of rows, or a plain value.
_MOST_DEPTH = 8
_LONGEST_SEPARATOR = 16


class Finding(enum.Enum):
    IN_ORDER = enum.auto()
    NO_ROWS = enum.auto()  # It describes the batch as a whole.
    OTHER = enum.auto()


def is_in_order(
    batch: Any, alone: Sequence[Any] | None, count: int, collate: Callable[[list[int]], Any]
) -> bool:
    """Whether the batch's rows are those of its samples, in their order.

    Args:
        batch: What the function made of `count` samples, of which there are at least two.
        alone: What it made of each alone. None if it cannot take them so.
        count: How many samples there are.
        collate: Calls the function again, on the samples with these numbers.
    """
    if alone is None:
        other = collate([*range(count), 0])
        doubtful = {path: field for path, field in _fields(batch, other).items() if not _is_plain(field)}
        return bool(doubtful) and _follow_their_samples(doubtful, other, count, collate)
    fields = _fields(batch, alone[0])
    singles = [_fields(single, batch) for single in alone]
    findings = {path: _finding(field, [s.get(path) for s in singles]) for path, field in fields.items()}
    doubtful = {path: fields[path] for path, finding in findings.items() if finding is Finding.OTHER}
    if doubtful:
        has_moved = likely_order(batch, alone) is not None
        return not has_moved and _follow_their_samples(doubtful, alone[0], count, collate)
    return Finding.IN_ORDER in findings.values()


def cannot_be_undone(batch: Any, alone: Sequence[Any]) -> bool:
    """Whether every field has its rows in the order of `alone`, and none could put them back in another."""
    singles = [_fields(single, batch) for single in alone]
    for path, field in _fields(batch, alone[0]).items():
        is_in_place = _is_plain(field) or _has_rows_in_order(field, [single.get(path) for single in singles])
        if not is_in_place or isinstance(field, str) or _names_its_rows(field):
            return False
    return True


def likely_order(batch: Any, alone: Sequence[Any]) -> list[int] | None:
    """For a batch whose rows have moved: each row's sample, by its largest such field. It proves nothing."""
    singles = [_fields(single, batch) for single in alone]
    for path, field in sorted(_fields(batch, alone[0]).items(), key=lambda item: -_size(item[1])):
        own = [single.get(path) for single in singles]
        if _finding(field, own) is Finding.OTHER:
            for rows, wanted in _as_rows(field, own):
                for at_start in True, False:
                    if (order := _matching(rows, wanted, at_start)) is not None:
                        return order
    return None


def _fields(batch: Any, other: Any, path: tuple[Any, ...] = ()) -> Fields:
    """`other` is a batch of another size. A list that is as long there holds fields, and else rows."""
    if isinstance(batch, PackedSequence):
        padded, lengths = pad_packed_sequence(batch, batch_first=True)
        return {(*path, "padded"): as_array(padded), (*path, "lengths"): lengths.numpy()}
    if isinstance(batch, torch.Tensor | np.ndarray):
        return {path: _dense(batch)}
    is_sequence = isinstance(batch, list | tuple)
    if is_sequence and not (isinstance(other, list | tuple) and len(other) == len(batch)):
        return {path: list(batch)}
    inner = _parts(batch)
    if not inner or len(path) == _MOST_DEPTH:
        return {path: batch}
    others = _parts(other)
    fields: Fields = {}
    for name, part in inner.items():
        fields |= _fields(part, others.get(name), (*path, name))
    return fields


def _parts(value: Any) -> Mapping[Any, Any]:
    if (found := children(value)) is not None:
        return dict(found)
    return {} if callable(value) else getattr(value, "__dict__", {})


def _dense(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_nested:
        return list(value.unbind())
    if isinstance(value, torch.Tensor) and value.layout != torch.strided:
        value = value.to_dense()
    return as_array(value)


def _is_plain(field: Any) -> bool:
    is_scalar = isinstance(field, np.ndarray) and not field.ndim
    return is_scalar or isinstance(field, str | int | float | np.generic | torch.device | torch.dtype | None)


def _size(field: Any) -> int:
    return field.size if isinstance(field, np.ndarray) else len(field) if isinstance(field, list) else 0


def _finding(field: Any, alone: list[Any]) -> Finding:
    if _is_plain(field) and not isinstance(field, str):
        return Finding.NO_ROWS
    if _has_rows_in_order(field, alone) or _is_joined(field, alone):
        return Finding.IN_ORDER
    # What one sample gives alone has no row for each, as a causal mask of the longest has not.
    if _is_offsets(field, alone) or any(_is_equal(field, own) for own in alone):
        return Finding.NO_ROWS
    return Finding.OTHER


def _has_rows_in_order(field: Any, alone: list[Any]) -> bool:
    for rows, wanted in _as_rows(field, alone):
        for at_start in True, False:
            if all(_holds(row, own, at_start) for row, own in zip(rows, wanted, strict=True)):
                return True
    return False


def _as_rows(field: Any, alone: list[Any]) -> Iterator[tuple[Sequence[Any], list[Any]]]:
    """Each way to see the field as a row for each sample, with each sample's own row."""
    if isinstance(field, list):
        if len(field) == len(alone) and all(isinstance(own, list) and len(own) == 1 for own in alone):
            yield field, [own[0] for own in alone]
    elif isinstance(field, np.ndarray) and all(isinstance(own, np.ndarray) for own in alone):
        for axis in np.flatnonzero(np.array(field.shape) == len(alone)).tolist():
            if all(own.ndim == field.ndim and own.shape[axis] == 1 for own in alone):
                yield list(np.moveaxis(field, axis, 0)), [own.squeeze(axis) for own in alone]
            elif all(own.ndim == field.ndim - 1 for own in alone):  # They were squeezed.
                yield list(np.moveaxis(field, axis, 0)), alone


def _holds(row: Any, own: Any, at_start: bool) -> bool:
    """Whether `row` is `own`, but for padding after it or else before it."""
    if isinstance(row, torch.Tensor) and isinstance(own, torch.Tensor):
        row, own = _dense(row), _dense(own)
    if isinstance(row, np.ndarray) and isinstance(own, np.ndarray) and row.ndim == own.ndim > 0:
        ends = zip(row.shape, own.shape, strict=True)
        row = row[tuple(slice(short) if at_start else slice(long - short, None) for long, short in ends)]
    elif isinstance(row, list) and isinstance(own, list):
        row = row[: len(own)] if at_start else row[len(row) - len(own) :]
    return _is_equal(row, own)


def _is_equal(one: Any, other: Any, depth: int = _MOST_DEPTH) -> bool:
    if one is other:
        return True
    if isinstance(one, torch.Tensor | np.ndarray | np.generic) or is_image_class(type(one)):
        one, other = _dense(one), _dense(other)
        if isinstance(one, np.ndarray) and not one.dtype.hasobject:
            has_nans = one.dtype.kind == np.asarray(other).dtype.kind == "f"
            return np.array_equal(one, other) or (has_nans and np.array_equal(one, other, equal_nan=True))
        one, other = list(one), list(other)
    ones, others = _parts(one), _parts(other)
    if ones and depth:
        return ones.keys() == others.keys() and all(_is_equal(ones[n], others[n], depth - 1) for n in ones)
    return (one == other) is True or (one != one and other != other) is True


def _is_joined(field: Any, alone: list[Any]) -> bool:
    """Whether the field is the samples' own values, one after another, as for an `EmbeddingBag`."""
    if isinstance(field, str) and all(isinstance(own, str) for own in alone):
        separators = (field[len(alone[0]) :][:length] for length in range(_LONGEST_SEPARATOR + 1))
        return any(field == separator.join(alone) for separator in separators)
    if isinstance(field, list) and all(isinstance(own, list) for own in alone):
        return _is_equal(field, [item for own in alone for item in own])
    if not all(isinstance(own, np.ndarray) and own.ndim == np.ndim(field) for own in alone):
        return False
    for axis, length in enumerate(field.shape):
        fits = len({own.shape[:axis] + own.shape[axis + 1 :] for own in alone}) == 1
        if fits and length == sum(own.shape[axis] for own in alone):
            joined = np.concatenate(alone, axis)
            lengths = [own.shape[axis] for own in alone]
            if _is_equal(field, joined) or _is_shifted(field, joined, axis, lengths):
                return True
    return False


def _is_shifted(field: np.ndarray, joined: np.ndarray, axis: int, lengths: list[int]) -> bool:
    """Whether each sample's values only have a whole number added, which rises from 0 with its row.

    So it is for the edges of graphs, and for boxes that carry their image's number.
    """
    if field.shape != joined.shape or field.dtype.kind not in "if":
        return False
    added = np.moveaxis(field - joined, axis, 0)
    starts = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)
    is_even = np.array_equal(added, added[starts]) and np.array_equal(added, added.round())
    return is_even and not added[: lengths[0]].any() and bool(np.all(added[1:] >= added[:-1]))


def _is_offsets(field: Any, alone: list[Any]) -> bool:
    """Whether it says where each row begins or ends, or that no row has moved."""
    if not all(map(_is_integers, [field, *alone])):
        return False
    field, *singles = map(np.asarray, [field, *alone])
    if all(own.tolist() == [0] for own in singles):
        return bool(field[0] == 0 and np.all(field[1:] >= field[:-1]))
    ends = np.cumsum([own[-1] for own in singles]).tolist()
    return field.tolist() in (ends, [0, *ends])


def _is_integers(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iu" and len(value) > 0
    return isinstance(value, list) and set(map(type, value)) == {int}


def _names_its_rows(field: Any) -> bool:
    """Whether it has a number or a text for each row, and no two are equal."""
    if isinstance(field, np.ndarray) and field.size == max(field.shape, default=0):
        field = field.ravel().tolist()
    is_plain = isinstance(field, list) and all(map(_is_plain, field))
    return is_plain and len(set(map(repr, field))) == len(field)


def _matching(rows: Sequence[Any], wanted: list[Any], at_start: bool) -> list[int] | None:
    order = [-1] * len(rows)
    free = list(range(len(rows)))
    # The longest first, since a short sample may also be the beginning of a longer one.
    for sample in sorted(range(len(wanted)), key=lambda sample: -_size(wanted[sample])):
        row = next((row for row in free if _holds(rows[row], wanted[sample], at_start)), None)
        if row is None:
            return None
        order[row] = sample
        free.remove(row)
    return order


def _follow_their_samples(
    fields: Fields, other: Any, count: int, collate: Callable[[list[int]], Any]
) -> bool:
    """Whether each field's rows move just as the samples do.

    A function could reverse or turn its rows and follow one such move, but none follows both of these.
    """
    draws = DrawWatch()  # A function that draws might follow them by chance.
    samples = list(range(count))
    if count == 2:  # Reversing two rows is every move that there is, so each sample is given twice.
        samples *= 2
        doubled = _fields(collate(samples), other)
        if not all(_is_moved(doubled.get(path), field, [0, 1], 4) for path, field in fields.items()):
            return False
        fields = {path: doubled[path] for path in fields}
    numbers = list(range(len(samples)))
    for order in [*numbers[1:], 0], [1, 0, *numbers[2:]]:
        moved = _fields(collate([samples[number] for number in order]), other)
        if not all(_is_moved(field, moved.get(path), order, len(order)) for path, field in fields.items()):
            return False
    return not draws.drawn()


def _is_moved(field: Any, moved: Any, order: list[int], count: int) -> bool:
    """Whether `moved` holds these rows of a field that has `count`, but for rounding."""
    if isinstance(field, list) and isinstance(moved, list):
        return len(field) == count and _is_equal(moved, [field[row] for row in order])
    if not (isinstance(field, np.ndarray) and isinstance(moved, np.ndarray)):
        return False
    for axis in np.flatnonzero(np.array(field.shape) == count).tolist():
        expected = field.take(order, axis)
        if _is_equal(expected, moved):
            return True
        if expected.shape == moved.shape and field.dtype.kind == "f":
            rounding = 16 * np.finfo(field.dtype).eps * np.abs(field[np.isfinite(field)]).max(initial=0)
            if np.allclose(expected, moved, rtol=0, atol=rounding, equal_nan=True):
                return True
    return False
