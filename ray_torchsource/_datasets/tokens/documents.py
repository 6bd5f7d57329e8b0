"""Where a token file's documents begin: by its index, or else by the token that parts them."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ray_torchsource._datasets.tokens.files import MEGATRON_HEADER, TokenFile

logger = logging.getLogger(__name__)

# For a window's tokens and its start in the file, the places in it at which documents begin.
Beginnings = Callable[[NDArray[np.int64], int], NDArray[np.int64]]
_LOOKED_AT = 2**20
_SPECIAL_IDS = 3


def _index_of(file: TokenFile) -> Path | None:
    path = Path(file.path)
    index = Path(f"{path}.index") if path.suffix == ".ds" else path.with_suffix(".idx")
    return index if path.suffix in (".ds", ".bin") and index.exists() else None


def with_end_token(file: TokenFile, given: int | None) -> TokenFile:
    """A file that has no index ends with its end token. That is believed only of an id that looks special."""
    if not file.tokens or _index_of(file):
        return file
    if given is not None:
        return file._replace(parting=given)
    tokens = file.map()
    parting, ids = int(tokens[0 if file.parts_before else -1]), np.unique(tokens[-_LOOKED_AT:])
    if not (file.parts_before or parting in ids[:_SPECIAL_IDS] or parting in ids[-_SPECIAL_IDS:]):
        raise ValueError(
            f"{file.path} has no index of its documents, and its last token, {parting}, does not look like "
            "an end token. For positions=True, pass eos_token_id."
        )
    logger.info("The documents of %s are parted by the token %d.", file.path, parting)
    return file._replace(parting=parting)


def beginnings_in(file: TokenFile) -> Beginnings:
    if (index := _index_of(file)) is None:
        return lambda tokens, _: np.flatnonzero(tokens == file.parting) + (not file.parts_before)
    if index.suffix == ".index":
        ends = np.memmap(index, "<i8", "r")
        return lambda tokens, start: (
            np.array(ends[slice(*ends.searchsorted([start, start + len(tokens)]))]) - start
        )
    # Megatron has each sequence's byte offset, and the number of each document's first sequence.
    with index.open("rb") as opened:
        *_, sequences, documents = MEGATRON_HEADER.unpack(opened.read(MEGATRON_HEADER.size))
    offsets = np.memmap(index, "<i8", "r", MEGATRON_HEADER.size + 4 * sequences, sequences)
    firsts = np.memmap(index, "<i8", "r", MEGATRON_HEADER.size + 12 * sequences, documents)
    width = file.dtype.itemsize

    def beginnings(tokens: NDArray[np.int64], start: int) -> NDArray[np.int64]:
        # These arrays are not aligned, so NumPy's own search would copy them whole.
        inside = (bisect_left(offsets, at * width) for at in (start, start + len(tokens)))  # type: ignore[call-overload]
        return np.array(offsets[firsts[slice(*(bisect_left(firsts, n) for n in inside))]]) // width - start  # type: ignore[call-overload]

    return beginnings


def positions_from(beginnings: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    """They count from 0 at the window's start, and again at each beginning."""
    latest, beginnings = np.zeros(width, np.int64), beginnings[beginnings < width]
    latest[beginnings] = beginnings
    return np.arange(width) - np.maximum.accumulate(latest)
