"""Reading windows of tokens from many files, of which few are open at a time."""

import copy
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_torchsource._datasets.tokens.documents import beginnings_in, positions_from
from ray_torchsource._datasets.tokens.files import TokenFile

# Each map holds a file descriptor, and a process often has only 1,024.
_OPEN_FILES = 128


class Windows:
    """Each source's samples: `width` tokens from every `stride`-th token of each of its files."""

    def __init__(self, sources: Sequence[Sequence[TokenFile]], strides: Sequence[int], width: int) -> None:
        counts = [
            [_window_count(file, width, stride) for file in files]
            for files, stride in zip(sources, strides, strict=True)
        ]
        self.lengths = [sum(row) for row in counts]
        for files, length in zip(sources, self.lengths, strict=True):
            if not length:
                raise _too_short(files, width)
        self._width = width
        self._files = [file for files in sources for file in files]
        self._strides = np.array(strides, dtype=np.int64)
        self._source_starts = np.array([0, *accumulate(self.lengths)], dtype=np.int64)
        self._file_starts = np.array([0, *accumulate(n for row in counts for n in row)], dtype=np.int64)
        self._start_cache()

    def read(self, sources: NDArray[np.int64], samples: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns one row of tokens for each (source, sample)."""
        width, tokens_of, places = self._width, self._tokens_of, self._places(sources, samples)
        rows = np.empty((len(places), width), dtype=np.int64)
        # A view keeps its file open, so a large batch is copied in runs.
        for first in range(0, len(places), _OPEN_FILES):
            run = slice(first, first + _OPEN_FILES)
            views = [tokens_of(file)[start : start + width] for file, start in places[run]]
            np.concatenate(views, out=rows[run].reshape(-1))
        return rows

    def positions(
        self, sources: NDArray[np.int64], samples: NDArray[np.int64], rows: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Each token's position in its document, for the `rows` that `read` gave."""
        positions = np.empty_like(rows)
        for number, (file, start) in enumerate(self._places(sources, samples)):
            positions[number] = positions_from(self._beginnings_of(file)(rows[number], start), self._width)
        return positions

    def between(self, start: Fraction, stop: Fraction) -> "Windows":
        """That fraction of each source, without its last windows that reach into the next fraction."""
        part, firsts = copy.copy(self), [round(length * start) for length in self.lengths]
        overlaps = [(self._width - 1) // stride * (stop < 1) for stride in self._strides.tolist()]
        part.lengths = [
            round(n * stop) - first - overlap
            for n, first, overlap in zip(self.lengths, firsts, overlaps, strict=True)
        ]
        if (least := min(part.lengths)) < 1:
            source = part.lengths.index(least)
            raise ValueError(
                f"Source {source} has {self.lengths[source]:,} samples, so a part of {float(stop - start):g} "
                "would get none of them. Make that part larger."
            )
        part._source_starts = self._source_starts + np.array([*firsts, 0])
        return part

    def _places(self, sources: NDArray[np.int64], samples: NDArray[np.int64]) -> list[tuple[int, int]]:
        """Each sample's file, and its first token there."""
        numbers = self._source_starts[sources] + samples
        files = self._file_starts.searchsorted(numbers, "right") - 1
        starts = (numbers - self._file_starts[files]) * self._strides[sources]
        return list(zip(files.tolist(), starts.tolist(), strict=True))

    def _start_cache(self) -> None:
        files = self._files  # Closing over `self` would make a cycle, and keep the maps open.
        self._tokens_of = lru_cache(_OPEN_FILES)(lambda number: files[number].map())
        self._beginnings_of = lru_cache(_OPEN_FILES)(lambda number: beginnings_in(files[number]))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.endswith("_of")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_cache()


def _window_count(file: TokenFile, width: int, stride: int) -> int:
    return max(0, (file.tokens - width) // stride + 1)


def tokens_left_over(file: TokenFile, width: int, stride: int) -> int:
    """The tokens at a file's end that fill no window. A gap that the stride asks for is not among them."""
    windows = _window_count(file, width, stride)
    if not windows:
        return file.tokens
    return max(0, file.tokens - (windows - 1) * stride - max(width, stride))


def _too_short(files: Sequence[TokenFile], width: int) -> ValueError:
    longest = max(files, key=lambda file: file.tokens)
    among = f", the longest of {len(files)} files," if len(files) > 1 else ""
    return ValueError(
        f"{longest.path}{among} is too short for one sample: it has {longest.tokens:,} tokens, and a sample "
        f"takes sequence_length + 1 = {width:,}. Lower sequence_length, or leave this source out."
    )
