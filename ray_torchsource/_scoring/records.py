"""Giving the dicts in a model's output the same keys, so that they fit one column whatever the batch size.

A job's folder does the same between batches: a key that a row lacks is null there.
"""

from itertools import chain, islice
from typing import Any

from ray_torchsource._columns.encode import MAX_DEPTH

MOST_KEYS = 256  # With more, the keys are data, as in a bag of words, and most values would be null.


def with_the_same_keys(values: list[Any], depth: int = 0) -> list[Any]:
    """The values, with None under each key that a dict lacks and its like in another row has."""
    present = [value for value in values if value is not None]
    classes = set(map(type, present))
    if depth >= MAX_DEPTH or classes not in ({dict}, {list}):
        return values
    filled = _filled_dicts(present, depth) if classes == {dict} else _filled_lists(present, depth)
    in_turn = iter(filled)
    return [None if value is None else next(in_turn) for value in values]


def _filled_dicts(dicts: list[dict[Any, Any]], depth: int) -> list[dict[Any, Any]]:
    keys = list(dict.fromkeys(chain.from_iterable(dicts)))
    if not 0 < len(keys) <= MOST_KEYS or not all(type(key) is str for key in keys):
        return dicts
    columns = [with_the_same_keys([each.get(key) for each in dicts], depth + 1) for key in keys]
    return [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]


def _filled_lists(lists: list[list[Any]], depth: int) -> list[list[Any]]:
    if {dict, list}.isdisjoint(map(type, chain.from_iterable(lists))):
        return lists
    items = iter(with_the_same_keys(list(chain.from_iterable(lists)), depth + 1))
    return [list(islice(items, len(each))) for each in lists]
