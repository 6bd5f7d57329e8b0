"""Before a pass, the ranks take rank 0's seed, and compare where they stand and what they hold."""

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


def failed_elsewhere(rank: int) -> RuntimeError:
    return RuntimeError(f"Rank {rank} could not read its data, so this rank stops too. Its error says why.")


class Meetings:
    """One loader's meetings with its twins on the other ranks."""

    def __init__(self, ranks: Ranks, kind: str) -> None:
        self.ranks, self._kind = ranks, kind
        self._name: str | None = None
        self._number = 0
        self._open: Channel | None = None

    def begin(
        self, seed: int, offer: Callable[[int], Offer], compare: Callable[[list[Offer]], None]
    ) -> Offer:
        """Makes this rank's offer, given rank 0's seed. `finish` must follow."""
        if self._name is None:
            counts = _INTRODUCED.setdefault(self.ranks.group, Counter())
            counts[self._kind] += 1
            self._name = f"ray_torchsource/{self._kind}{counts[self._kind]}"
        self._number += 1
        self.channel = channel = Channel(self.ranks, f"{self._name}/{self._number}")
        self._open, self._compare = channel, compare
        say = channel.answer if self.ranks.index else channel.open
        if self.ranks.index:
            seed = channel.listen().seed
        try:
            own = offer(seed)
        except Exception:
            say(Offer(seed, failed=True))
            self._open = None
            channel.close()
            raise
        say(own)
        return own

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
        for rank, offer in enumerate(offers):
            for name, value in offer.terms.items():
                if value != (first := offers[0].terms.get(name)):
                    raise ValueError(
                        f"The loader's {name} is {first} on rank 0 and {value} on rank {rank}, so samples "
                        "would be lost or repeated. Set it up alike on all ranks, load a state on all of "
                        "them, and make the same passes."
                    )

    def withdraw(self) -> bool:
        """Undoes a meeting to which no other rank has come."""
        if self._open is None or self.ranks.index or not self._open.withdraw():
            return False
        self._open = None
        self._number -= 1
        if not self._number:
            _INTRODUCED[self.ranks.group][self._kind] -= 1
            self._name = None
        return True
