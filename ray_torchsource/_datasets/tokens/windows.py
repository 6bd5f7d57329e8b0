"""Reading windows of tokens from many files, of which few are open at a time."""

import copy
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_torchsource._datasets.files.file import fetch_all
from ray_torchsource._datasets.remote.cache import DiskCache
from ray_torchsource._datasets.tokens.documents import (
    Beginnings,
    beginnings_in,
    index_extents,
    positions_from,
)
from ray_torchsource._datasets.tokens.files import TokenFile
from ray_torchsource._datasets.tokens.in_store import Place, StoredTokens
from ray_torchsource._datasets.tokens.sorted_numbers import MappedNumbers

# Each map holds a file descriptor, and a process often has only 1,024.
_OPEN_FILES = 128


class Windows:
    """Each source's samples: `width` tokens from every `stride`-th token of each of its files."""

    def __init__(
        self,
        sources: Sequence[Sequence[TokenFile]],
        strides: Sequence[int],
        width: int,
        cache: DiskCache | None,
        *,
        with_positions: bool,
    ) -> None:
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
        self._stored: StoredTokens | None = None
        if not all(file.file.is_local for file in self._files):
            self._stored = StoredTokens(self._files, width, cache, with_positions=with_positions)
        self._start_cache()

    @property
    def is_local(self) -> bool:
        return self._stored is None

    @property
    def wants_announcements(self) -> bool:
        return self._stored is not None and not self._stored.prefetcher.is_resting

    def announce(self, sources: NDArray[np.int64], samples: NDArray[np.int64]) -> None:
        """Starts to fetch those of these windows that lie in a store."""
        if self._stored is not None:
            self._stored.announce(self._places(sources, samples))

    def read(self, sources: NDArray[np.int64], samples: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns one row of tokens for each (source, sample)."""
        places = self._places(sources, samples)
        rows = np.empty((len(places), self._width), dtype=np.int64)
        fetched = [None] * len(places) if self._stored is None else self._stored.read(places)
        # A view keeps its file open, so a large batch is copied in runs.
        for first in range(0, len(places), _OPEN_FILES):
            run = slice(first, first + _OPEN_FILES)
            np.concatenate(self._views(places[run], fetched[run]), out=rows[run].reshape(-1))
        return rows

    def _views(self, places: list[Place], fetched: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        width = self._width
        tokens_of = self._tokens_of
        return [
            tokens_of(file)[start : start + width] if window is None else window
            for (file, start), window in zip(places, fetched, strict=True)
        ]

    def positions(
        self, sources: NDArray[np.int64], samples: NDArray[np.int64], rows: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Each token's position in its document, for the `rows` that `read` gave."""
        places = self._places(sources, samples)
        positions = np.empty_like(rows)

        def fill(row: int) -> None:
            file, start = places[row]
            positions[row] = positions_from(self._beginnings_of(file)(rows[row], start), self._width)

        has_long_searches = self._stored is not None and self._stored.has_large_indexes
        fetch_all(fill, range(len(places)), together=has_long_searches)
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

    def _places(self, sources: NDArray[np.int64], samples: NDArray[np.int64]) -> list[Place]:
        numbers = self._source_starts[sources] + samples
        files = self._file_starts.searchsorted(numbers, "right") - 1
        starts = (numbers - self._file_starts[files]) * self._strides[sources]
        return list(zip(files.tolist(), starts.tolist(), strict=True))

    def _start_cache(self) -> None:
        files = self._files  # Closing over `self` would make a cycle, and keep the maps open.
        self._tokens_of = lru_cache(_OPEN_FILES)(lambda number: files[number].map())
        self._beginnings_of = lru_cache(_OPEN_FILES)(partial(_beginnings, files, self._stored))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.endswith("_of")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_cache()


def _beginnings(files: list[TokenFile], stored: StoredTokens | None, number: int) -> Beginnings:
    file = files[number]
    if stored is not None and not file.file.is_local:
        return beginnings_in(file, stored.index_of(number))
    index = file.listed.document_index
    return beginnings_in(file, [MappedNumbers(index.path, extent) for extent in index_extents(file) if index])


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
