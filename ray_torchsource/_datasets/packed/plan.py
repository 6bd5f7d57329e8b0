"""Which examples share a row: the longest go first, each into the fullest row that still has room for it.

That is best-fit decreasing. Examples of one length are placed together, and so are rows with the same room,
so the time follows the number of different lengths more than the number of examples.
A loader's state counts rows, so the plan for given lengths never changes.
"""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


class Plan(NamedTuple):
    """Row `r` holds `examples[bounds[r] : bounds[r + 1]]`. Rows are in the order of their first examples."""

    examples: Numbers
    bounds: Numbers


def plan_rows(lengths: Numbers, row_length: int) -> Plan:
    """No length may be above `row_length`."""
    lengths = np.maximum(lengths, 1)  # An empty example gets a place too, so that its length is checked.
    longest_first = np.argsort(-lengths, kind="stable")
    distinct, counts = np.unique(lengths, return_counts=True)
    rows = _Rows(row_length)
    for length, count in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        rows.place(length, count)

    row_of_example = np.empty(len(lengths), np.int64)
    row_of_example[longest_first] = rows.row_of_each_placed()
    # The rows were opened longest first, and a loader without a shuffle should not read them that way.
    first_of_row = np.full(rows.count, len(lengths))
    np.minimum.at(first_of_row, row_of_example, np.arange(len(lengths)))
    examples = np.argsort(first_of_row[row_of_example], kind="stable")
    sizes = np.bincount(row_of_example)[np.argsort(first_of_row)]
    return Plan(examples, np.concatenate([[0], np.cumsum(sizes)]))


class _Rows:
    """The rows so far, as ranges of row numbers by the room that they have left."""

    def __init__(self, row_length: int) -> None:
        self.count = 0
        self._row_length = row_length
        self._ranges: dict[int, list[range]] = {}
        self._rooms: list[int] = []  # The keys of `_ranges`, sorted.
        # Each is a first row, a number of rows from there, and how many examples each of them was given.
        self._placements: list[tuple[int, int, int]] = []

    def place(self, length: int, count: int) -> None:
        """Places `count` examples of one length."""
        while count:
            room, rows = self._take_fullest(length, count)
            # A row that gets one is fuller than its equals, so it gets more for as long as they fit.
            per_row = min(room // length, count)
            used = min(len(rows), count // per_row)
            self._placements.append((rows.start, used, per_row))
            self._put(room, rows[used:])
            self._put(room - per_row * length, rows[:used])
            count -= used * per_row

    def row_of_each_placed(self) -> Numbers:
        """In the order in which the examples were placed."""
        first_rows, row_counts, per_row = np.array(self._placements, np.int64).reshape(-1, 3).T
        rows_before = np.cumsum(row_counts) - row_counts
        rows = np.arange(row_counts.sum()) + np.repeat(first_rows - rows_before, row_counts)
        return np.repeat(rows, np.repeat(per_row, row_counts))

    def _take_fullest(self, length: int, count: int) -> tuple[int, range]:
        """The least room that is enough for `length`, and rows with it. They are new if none has room."""
        position = bisect_left(self._rooms, length)
        if position == len(self._rooms):
            needed = max(1, count // (self._row_length // length))
            self.count += needed
            return self._row_length, range(self.count - needed, self.count)
        room = self._rooms[position]
        rows = self._ranges[room].pop()
        if not self._ranges[room]:
            del self._ranges[room]
            del self._rooms[position]
        return room, rows

    def _put(self, room: int, rows: range) -> None:
        if not (room and rows):
            return
        if room not in self._ranges:
            self._ranges[room] = []
            insort(self._rooms, room)
        self._ranges[room].append(rows)
