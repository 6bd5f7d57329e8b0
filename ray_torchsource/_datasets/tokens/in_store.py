"""The windows and the document indexes of token files in a store, as ranges of their bytes."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ray_torchsource._datasets.remote.cache import DiskCache
from ray_torchsource._datasets.remote.ranges import Prefetcher, Range
from ray_torchsource._datasets.remote.versions import Versions
from ray_torchsource._datasets.tokens.documents import index_extents
from ray_torchsource._datasets.tokens.files import TokenFile
from ray_torchsource._datasets.tokens.sorted_numbers import FetchedNumbers

Place = tuple[int, int]
"""A window's file, by number, and its first token there."""

# In a larger index, the block that was announced for a window is often not the right one.
_LARGE_INDEX_BYTES = 2**20


class StoredTokens:
    """Reads those of a dataset's files that are not local, and passes over the others.

    Attributes:
        prefetcher: What fetches the bytes.
        has_large_indexes: Whether finding a window's documents may take requests that were not announced.
    """

    def __init__(
        self, files: Sequence[TokenFile], width: int, cache: DiskCache | None, *, with_positions: bool
    ) -> None:
        self._files = files
        self._with_positions = with_positions
        self._width = width
        self._is_stored = [not file.file.is_local for file in files]
        self._offsets = [file.offset for file in files]
        self._dtypes = [file.dtype for file in files]
        self._token_bytes = [file.dtype.itemsize for file in files]
        # The index of file n has the number len(files) + n.
        indexes = [file.listed.document_index if with_positions else None for file in files]
        versions = Versions([*(file.file for file in files), *indexes], asks=cache is not None)
        self.prefetcher = Prefetcher(versions, cache)
        self.has_large_indexes = any(index and index.size > _LARGE_INDEX_BYTES for index in indexes)

    def announce(self, places: list[Place]) -> None:
        ranges = []
        for window, (number, start) in zip(self._ranges(places), places, strict=True):
            if self._is_stored[number]:
                ranges.append(window)
                ranges += self._likely_blocks(number, start) if self._with_positions else []
        self.prefetcher.announce(ranges)

    def read(self, places: list[Place]) -> list[np.ndarray | None]:
        """Each window's tokens, or None for a local one."""
        is_stored = self._is_stored
        dtypes = self._dtypes
        contents = iter(self.prefetcher.read([each for each in self._ranges(places) if is_stored[each[0]]]))
        return [
            np.frombuffer(next(contents), dtypes[number]) if is_stored[number] else None
            for number, _ in places
        ]

    def index_of(self, number: int) -> list[FetchedNumbers]:
        read = partial(self._read_index, number)
        return [FetchedNumbers(read, extent) for extent in index_extents(self._files[number])]

    def _ranges(self, places: list[Place]) -> list[Range]:
        offsets = self._offsets
        sizes = self._token_bytes
        width = self._width
        return [
            (number, offsets[number] + start * sizes[number], width * sizes[number])
            for number, start in places
        ]

    def _likely_blocks(self, number: int, start: int) -> list[Range]:
        file = self._files[number]
        blocks = [extent.block(extent.likely_block(start / file.tokens)) for extent in index_extents(file)]
        return [(len(self._files) + number, *block) for block in blocks]

    def _read_index(self, number: int, start: int, length: int) -> bytes:
        (content,) = self.prefetcher.read([(len(self._files) + number, start, length)])
        return content
