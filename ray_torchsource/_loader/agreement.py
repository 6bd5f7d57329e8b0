"""Checking, as an epoch goes by, that the readers of one sequence have all read the same.

Readers that each keep every n-th item of a sequence cover it only if their sequences are equal. So each
takes a digest of every block that it reads, and shows it here as a `Proof`.
"""

from collections.abc import Callable
from typing import NamedTuple

from ray_torchsource._loader.channel import Channel

_MOST_WAITING = 10_000


class Proof(NamedTuple):
    """The digest of one block of a sequence, which `readers` readers read in all."""

    sequence: str
    block: int
    digest: int
    readers: int


class Agreement:
    """Compares proofs among the ranks. Without a channel, it compares those of this rank's workers.

    No rank waits for another. Whoever shows a block second finds a difference, and leaves word for the rest.
    """

    def __init__(self, channel: Channel | None, error: Callable[[], Exception]) -> None:
        self._channel = channel
        self.error = error
        self._first: dict[tuple[str, int], list[int]] = {}  # A digest, and how many have shown it.
        self._has_shown_all = False

    def show(self, proofs: list[Proof], *, is_all: bool = False) -> None:
        """Takes the proofs out of the list. It raises if this rank or another has found a difference."""
        has_news = bool(proofs)
        agrees = all(map(self._agrees, proofs))
        proofs.clear()
        if not agrees:
            if self._channel:
                self._channel.raise_alarm()
            raise self.error()
        if self._channel and is_all and not self._has_shown_all:
            self._channel.arrive()
            self._has_shown_all = True
        if has_news:
            self.check_others()

    def check_others(self) -> None:
        if self._channel and self._channel.has_alarm():
            raise self.error()

    def finish(self, patience: float) -> None:
        """After the last block: gives the other ranks a moment to show theirs, so that all raise."""
        if self._channel:
            self._channel.wait_for_all(patience)
            self.check_others()

    def _agrees(self, proof: Proof) -> bool:
        if self._channel:
            pinned = self._channel.pin(f"{proof.sequence}/{proof.block}", str(proof.digest), proof.readers)
            return int(pinned) == proof.digest
        key = proof.sequence, proof.block
        first = self._first.setdefault(key, [proof.digest, 0])
        first[1] += 1
        if first[1] == proof.readers:
            del self._first[key]
        elif len(self._first) > _MOST_WAITING:  # Without a channel, other ranks' readers never come.
            del self._first[next(iter(self._first))]
        return first[0] == proof.digest
