"""The digest of a value, and how digests combine into that of their holder."""

from collections.abc import Iterable
from typing import NamedTuple

import xxhash


class Digest(NamedTuple):
    """A value, summed up.

    The first two fields differ only in how they take code. Tensors' contents are kept apart from both,
    so that a message can tell other weights from other layers.
    """

    by_bytecode: str
    by_source: str
    weights: str = ""


def word(text: str) -> Digest:
    """The digest of something that `text` says in full."""
    return Digest(text, text)


def of_weights(content: str) -> Digest:
    return Digest("weights", "weights", content)


def combined(label: str, digests: Iterable[Digest]) -> Digest:
    """One digest for several, in their order."""
    digests = list(digests)
    weights = [digest.weights for digest in digests if digest.weights]
    return Digest(
        hashed(label, *[digest.by_bytecode for digest in digests]),
        hashed(label, *[digest.by_source for digest in digests]),
        hashed(*weights) if weights else "",
    )


def named(label: str, digests: dict[str, Digest]) -> Digest:
    """One digest for several that have names, whatever their order."""
    names = sorted(digests)
    return combined(hashed(label, *names), [digests[name] for name in names])


def hashed(*values: object) -> str:
    """The digest of plain values: texts, numbers, and lists or tuples of them."""
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())
