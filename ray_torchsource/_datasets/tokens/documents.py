"""Where a token file's documents begin: by its index, or else by the token that parts them."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from ray_torchsource._datasets.tokens.files import MEGATRON_HEADER, TokenFile
from ray_torchsource._datasets.tokens.sorted_numbers import Extent, Numbers, SortedNumbers

logger = logging.getLogger(__name__)

_LOOKED_AT = 2**20
_SPECIAL_IDS = 3

Beginnings = Callable[[Numbers, int], Numbers]
"""For a window's tokens and its start in the file, the places in it at which documents begin."""


def with_end_token(file: TokenFile, given: int | None) -> TokenFile:
    """A file that has no index ends with its end token. That is believed only of an id that looks special."""
    if not file.tokens or index_extents(file):
        return file
    if given is not None:
        return file._replace(parting=given)
    parting = int(file.read(0, 1)[0]) if file.parts_before else _last_token(file)
    logger.info("The documents of %s are parted by the token %d.", file.path, parting)
    return file._replace(parting=parting)


def _last_token(file: TokenFile) -> int:
    count = min(file.tokens, _LOOKED_AT)
    tokens = file.read(file.tokens - count, count)
    last = int(tokens[-1])
    ids = np.unique(tokens)
    if not (last in ids[:_SPECIAL_IDS] or last in ids[-_SPECIAL_IDS:]):
        raise ValueError(
            f"{file.path} has no index of its documents, and its last token, {last}, does not look like "
            "an end token. For positions=True, pass eos_token_id."
        )
    return last


def index_extents(file: TokenFile) -> list[Extent]:
    """The lists of numbers in the file's index that say where its documents begin."""
    index = file.listed.document_index
    if index is None:
        return []
    if index.path.endswith(".index"):  # datatrove has each document's end.
        extents = [Extent(0, index.size // 8, file.tokens)]
    else:  # Megatron has each sequence's byte offset, and the number of each document's first sequence.
        extents = [
            Extent(MEGATRON_HEADER.size + 4 * file.sequences, file.sequences, file.file.size),
            Extent(MEGATRON_HEADER.size + 12 * file.sequences, file.boundaries, file.sequences),
        ]
    return extents if all(extent.count for extent in extents) else []


def beginnings_in(file: TokenFile, lists: Sequence[SortedNumbers]) -> Beginnings:
    """`lists` has the numbers of each of the file's `index_extents`."""
    width = file.dtype.itemsize

    def by_parting(tokens: Numbers, start: int) -> Numbers:
        return np.flatnonzero(tokens == file.parting) + (not file.parts_before)

    def by_ends(tokens: Numbers, start: int) -> Numbers:
        _, ends = lists[0].between(start, start + len(tokens))
        return ends - start

    def by_sequences(tokens: Numbers, start: int) -> Numbers:
        first, offsets = lists[0].between(start * width, (start + len(tokens)) * width)
        _, opening_sequences = lists[1].between(first, first + len(offsets))
        return offsets[opening_sequences - first] // width - start

    return (by_parting, by_ends, by_sequences)[len(lists)]


def positions_from(beginnings: Numbers, width: int) -> Numbers:
    """They count from 0 at the window's start, and again at each beginning."""
    beginnings = beginnings[beginnings < width]
    latest = np.zeros(width, np.int64)
    latest[beginnings] = beginnings
    return np.arange(width) - np.maximum.accumulate(latest)
