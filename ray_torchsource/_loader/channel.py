"""Messages between ranks, through the store that their process group was set up with.

Unlike a group of our own, the store is already connected, waits for no GPU, and lets a rank ask whether
the others have come.
"""

import io
import math
import pickle
import time
from collections.abc import Callable
from typing import Any

from ray_torchsource._core.torch_compat.launchers import group_store, group_timeout
from ray_torchsource._loader.log import logger
from ray_torchsource._loader.ranks import Ranks

# torch's store refuses values above 8 MiB.
_CHUNK = 2**22
_QUIET_SECONDS = 30
_OPEN, _TAKEN, _WITHDRAWN = b"o", b"t", b"w"
_ADVICE = (
    "All ranks must make the same passes over a loader. To read on one rank alone, pass "
    'sharding="none", uneven="exact".'
)


class Channel:
    """Numbered rounds under one name. A round leaves nothing in the store."""

    def __init__(self, ranks: Ranks, name: str) -> None:
        assert ranks.group is not None
        self.ranks, self.name = ranks, name
        self._store: Any = group_store(ranks.group)
        self._timeout = group_timeout(ranks.group)
        self._round = 0

    def branch(self) -> "Channel":
        """A channel whose rounds cannot be mixed up with ours, even if a rank leaves them unfinished."""
        self._round += 1
        return Channel(self.ranks, f"{self.name}/{self._round}")

    def gather(self, value: Any) -> list[Any]:
        self._round += 1
        key = f"{self.name}/{self._round}"
        self._post(key, value, self.ranks.count)
        return self._collect(key)

    def exchange(self, parcels: dict[int, bytes], senders: list[int]) -> list[bytes]:
        """Sends each parcel to its rank, and returns those that `senders` have for this one."""
        self._round += 1
        for receiver, parcel in parcels.items():
            key, starts = (
                f"{self.name}/{self._round}/{self.ranks.index}>{receiver}",
                range(0, len(parcel), _CHUNK),
            )
            for number, start in enumerate(starts):
                self._store.set(f"{key}/{number}", parcel[start : start + _CHUNK])
            self._store.set(key, str(len(starts)))
        keys = [f"{self.name}/{self._round}/{sender}>{self.ranks.index}" for sender in senders]
        return [b"".join(self._take(f"{key}/{n}") for n in range(int(self._take(key)))) for key in keys]

    # A channel can instead hold one round that rank 0 opens. The others can end it while rank 0 is away.

    def open(self, value: Any) -> None:
        self._offer = pickle.dumps(value)
        self._store.set(self.name, _OPEN + self._offer)

    def withdraw(self) -> bool:
        """Takes back what `open` said, unless a rank has heard it."""
        return self._store.compare_set(self.name, _OPEN + self._offer, _WITHDRAWN) == _WITHDRAWN

    def listen(self, patience: float = math.inf) -> Any:
        """Waits for what rank 0 opens the round with. It gives None once `patience` has run out."""

        def taken() -> bool:
            if not self._store.check([self.name]) or (found := self._store.get(self.name)) == _WITHDRAWN:
                return False
            self._offer = found[1:]
            return self._store.compare_set(self.name, found, _TAKEN + self._offer) == _TAKEN + self._offer

        return pickle.loads(self._offer) if self._wait(taken, patience) else None

    def answer(self, value: Any) -> None:
        self._post(self.name, value, self.ranks.count - 1)

    def is_answered(self, patience: float) -> bool:
        return self._wait(lambda: self._store.check([f"{self.name}/full"]), patience)

    def close(self) -> list[Any]:
        """Every rank's value."""
        return [pickle.loads(self._offer), *self._collect(self.name)]

    # Or it can be a notice board, at which no rank waits for another.

    def pin(self, key: str, text: str, expected: int) -> str:
        """Returns the text of the first to pin one under `key`. `expected` will come in all."""
        key = f"{self.name}/{key}"
        first = self._store.compare_set(key, "", text)
        if self._store.add(f"{key}/count", 1) == expected:
            self._store.delete_key(key)
            self._store.delete_key(f"{key}/count")
        return first.decode()

    def raise_alarm(self) -> None:
        self._store.set(f"{self.name}/alarm", "")

    def has_alarm(self) -> bool:
        return self._store.check([f"{self.name}/alarm"])

    def arrive(self) -> None:
        self._store.add(f"{self.name}/arrived", 1)

    def wait_for_all(self, patience: float) -> None:
        """Until all ranks have called `arrive`, or one has raised the alarm."""
        key = f"{self.name}/arrived"
        self._wait(lambda: self._store.add(key, 0) >= self.ranks.count or self.has_alarm(), patience)

    def _post(self, key: str, value: Any, expected: int) -> None:
        self._store.append(f"{key}/values", pickle.dumps((self.ranks.index, value)))
        if self._store.add(f"{key}/posted", 1) == expected:
            self._store.set(f"{key}/full", "")

    def _collect(self, key: str) -> list[Any]:
        store = self._store
        self._wait(lambda: store.check([f"{key}/full"]))
        data = store.get(f"{key}/values")
        stream, values = io.BytesIO(data), []
        while stream.tell() < len(data):
            values.append(pickle.load(stream))
        if self.ranks.index:
            store.add(f"{key}/read", 1)
        else:
            # Rank 0 leaves last, since its process may hold the store.
            self._wait(lambda: store.add(f"{key}/read", 0) == self.ranks.count - 1)
            for name in ("", "/values", "/posted", "/full", "/read"):
                store.delete_key(key + name)
        return [value for _, value in sorted(values, key=lambda pair: pair[0])]

    def _take(self, key: str) -> bytes:
        self._wait(lambda: self._store.check([key]))
        value = self._store.get(key)
        self._store.delete_key(key)
        return value

    def _wait(self, done: Callable[[], bool], patience: float = math.inf) -> bool:
        start, said = time.monotonic(), False
        while not done():
            waited = time.monotonic() - start
            if waited > patience:
                return False
            if waited > self._timeout:
                raise RuntimeError(
                    f"Rank {self.ranks.index} waited {self._timeout:g} s, the process group's timeout, for "
                    f"the other ranks to read the same loader. {_ADVICE}"
                )
            if waited > _QUIET_SECONDS and not said:
                logger.warning("Rank %d is waiting for the other ranks. %s", self.ranks.index, _ADVICE)
                said = True
            time.sleep(min(waited / 16, 0.05))
        return True
