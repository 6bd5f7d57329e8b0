"""Before a pass, the ranks take rank 0's seed, and compare where they stand and what they hold."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ray_torchsource._loader.channel import Channel
from ray_torchsource._loader.ranks import Ranks

# Rank 0 waits this long before its first batch. After that, it may be taking a look on its own.
PATIENCE_SECONDS = 5.0
# How many loaders of each kind have met in a group. That is how a loader finds its twins.
_INTRODUCED: WeakKeyDictionary[Any, Counter[str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Offer:
    """One rank's side. `terms` must be equal on all ranks; the source compares `contents`."""

    seed: int
    terms: dict[str, Any] = field(default_factory=dict)
    contents: Any = None
    failed: bool = False
    lead: Any = None  # What the others take over from rank 0.


def failed_elsewhere(rank: int) -> RuntimeError:
    return RuntimeError(f"Rank {rank} could not read its data, so this rank stops too. Its error says why.")


def compare_terms(offers: list[Offer]) -> None:
    for rank, offer in enumerate(offers):
        for name, value in offer.terms.items():
            if value != (first := offers[0].terms.get(name)):
                raise ValueError(
                    f"The loader's {name} is {first} on rank 0 and {value} on rank {rank}, so samples would "
                    "be lost or repeated. Set it up alike on all ranks, load a state on all of them, and "
                    "make the same passes."
                )


class Meetings:
    """One loader's meetings with its twins on the other ranks."""

    def __init__(self, ranks: Ranks, kind: str) -> None:
        self.ranks, self._kind = ranks, kind
        self._name: str | None = None
        self._number = 0
        self._boards: Counter[int] = Counter()
        self._open: Channel | None = None

    def begin(
        self,
        offer: Callable[[Offer | None], Offer],
        compare: Callable[[list[Offer]], None],
        *,
        may_stay_alone: bool,
    ) -> Offer | None:
        """Makes this rank's offer, given rank 0's if this is another. `finish` must follow.

        With `may_stay_alone`, it gives None if the other ranks do not come soon, and no meeting has been.
        """
        if self._name is None:
            counts = _INTRODUCED.setdefault(self.ranks.group, Counter())
            counts[self._kind] += 1
            self._name = f"ray_torchsource/{self._kind}{counts[self._kind]}"
        self._number += 1
        self.channel = channel = Channel(self.ranks, f"{self._name}/{self._number}")
        self._open, self._compare = channel, compare
        say = channel.answer if self.ranks.index else channel.open
        rank_0s = None
        if self.ranks.index:
            rank_0s = channel.listen(PATIENCE_SECONDS if may_stay_alone else math.inf)
            if rank_0s is None:
                self._undo()
                return None
        try:
            own = offer(rank_0s)
        except Exception:
            say(Offer(0, failed=True))
            self._open = None
            channel.close()
            raise
        say(own)
        may_leave = may_stay_alone and not self.ranks.index and not channel.is_answered(PATIENCE_SECONDS)
        return None if may_leave and self.withdraw() else own

    def board(self, epoch: int) -> Channel:
        """The notice board of a pass. A rank may have looked into other epochs on its own."""
        self._boards[epoch] += 1
        return Channel(self.ranks, f"{self._name}/board/{epoch}/{self._boards[epoch]}")

    def give_back_board(self, epoch: int) -> None:
        """For a pass that has not used its board."""
        self._boards[epoch] -= 1

    def finish(self, *, patient: bool = True) -> None:
        """Compares the offers. Without being `patient`, rank 0 may leave that to a later call."""
        if (channel := self._open) is None:
            return
        if not (patient or self.ranks.index or channel.is_answered(PATIENCE_SECONDS)):
            return
        self._open = None
        offers = channel.close()
        for rank, offer in enumerate(offers):
            if offer.failed:
                raise failed_elsewhere(rank)
        self._compare(offers)
        compare_terms(offers)

    def withdraw(self) -> bool:
        """Undoes a meeting to which no other rank has come."""
        if self._open is None or self.ranks.index or not self._open.withdraw():
            return False
        self._undo()
        return True

    def _undo(self) -> None:
        self._open = None
        self._number -= 1
        if not self._number:
            _INTRODUCED[self.ranks.group][self._kind] -= 1
            self._name = None
