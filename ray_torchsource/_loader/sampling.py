"""Running a user's sampler, so that every rank and every resumed run gets the same indices from it."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from ray_torchsource._core.seeding import RandomStream, seed_all
from ray_torchsource._loader import epochs, orders
from ray_torchsource._loader.agreement import Proof
from ray_torchsource._loader.carried import Carried, Turn, plain
from ray_torchsource._loader.own_state import has_state, load_states, states_of
from ray_torchsource._loader.state import Place
from ray_torchsource._reading.sameness.sample_digests import digest

# A sampler of torch's cannot react to the training loop, so it is read this far ahead, which is quicker.
_READ_AHEAD = 4096
# The ranks compare this many indices at a time.
_BLOCK = 1024


class SamplerMemory:
    """Brings a sampler back to how it stood before an epoch, whenever that epoch is to be run again."""

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self.sampler = sampler
        # A StatefulDataLoader's samplers count only their position, which the loader's state has.
        layers = [s for s in orders.layers(sampler) if not type(s).__module__.startswith("torchdata.")]
        self._stateful = list(filter(has_state, layers))
        # We seed its torch generators for each epoch, and put them back.
        self.carried = Carried(sampler, [dataset, *seeded_generators(sampler).values()], self._stateful)
        # In this epoch, after so many items, a resumed sampler gets the states that were saved.
        self._saved_at: tuple[int, int, list[Any]] | None = None

    def run(self, place: Place, key: int, told: dict[int, int | None], items: Any = None) -> "SamplerRun":
        """Begins the epoch. `told` has each layer's epoch by its id. `items` stands in for the sampler."""
        run = SamplerRun(self.sampler, self.carried.begin(place.epoch), key, told, items)
        if self._saved_at is not None and self._saved_at[0] == place.epoch and place.begun:
            _, count, states = self._saved_at
            run.call_after(count, lambda: self._catch_up(states))
        return run

    def save(self, place: Place, run: "SamplerRun | None") -> dict[str, Any] | None:
        """None for a sampler that carries nothing from pass to pass."""
        count = 0
        if run is not None and run.turn.epoch == place.epoch:
            run.turn.go_on()
            count = run.count
        elif self._saved_at is not None and self._saved_at[0] == place.epoch:
            count = self._saved_at[1]
        values = self.carried.beginning_of(place.epoch)
        return {"values": plain(values), "now": states_of(self._stateful), "count": count} if values else None

    def restore(self, place: Place, saved: dict[str, Any] | None, *, is_own: bool) -> None:
        """`is_own` is False for another rank's state, where each rank has a sampler of its own."""
        saved = saved or {"values": {}, "now": [], "count": 0}
        self._saved_at = None
        if is_own and saved["now"]:
            with self.carried.loading():
                load_states(self._stateful, saved["now"])
            self._saved_at = place.epoch, saved["count"], saved["now"]
        if place.begun:
            self.carried.will_begin(place.epoch, saved["values"], only_alike=not is_own)
        else:
            self.carried.set_to(saved["values"], only_alike=not is_own)

    def _catch_up(self, states: list[Any]) -> None:
        """The user may have changed the sampler in mid-epoch, which running it again does not bring back."""
        if digest(states_of(self._stateful)) != digest(states):
            load_states(self._stateful, states)


class SamplerRun:
    """One pass over a sampler, under generators of its own. `proofs` collects digests of what it gave."""

    def __init__(self, sampler: Any, turn: Turn, key: int, told: dict[int, int | None], items: Any) -> None:
        self.turn = turn
        self.count = 0
        self.proofs: list[Proof] = []
        self.has_ended = False
        self.readers = 1  # Proofs are made once this is set to more.
        self._unproven: list[Any] = []
        self._blocks = 0
        self._due: tuple[int, Any] | None = None
        layers = orders.layers(sampler)
        is_torchs = all(type(s).__module__.startswith(("torch.", "builtins", "numpy")) for s in layers)
        self._read_ahead = _READ_AHEAD if is_torchs else 0
        own = seeded_generators(sampler)
        # What `set_epoch` draws must be the same on all ranks, and must not move the epoch's draws.
        self._generators = RandomStream(key + 1 & 2**64 - 1, also=own.values())
        with self._generators:
            for layer in layers:
                if (epoch := told.get(id(layer))) is not None:
                    epochs.tell(layer, epoch)
            seed_all(key)
            for depth, generator in own.items():
                generator.manual_seed((key >> 1) + depth)
            self._items: Iterator[Any] = iter(sampler if items is None else items())

    def call_after(self, count: int, function: Any) -> None:
        self._due = count, function

    def take(self, count: int) -> list[Any]:
        """The next `count` items or more, and fewer only at the end."""
        self.turn.go_on()
        wanted = max(count, min(self._read_ahead, self.count))
        with self._generators:
            items: list[Any] = []
            if self._due is not None and self._due[0] <= self.count + wanted:
                (after, function), self._due = self._due, None
                items = _copies(islice(self._items, max(after - self.count, 0)))
                function()
            items += _copies(islice(self._items, wanted - len(items)))
        self.count += len(items)
        self.has_ended = len(items) < wanted
        if self.readers > 1:
            self._prove(items)
        return items

    def _prove(self, items: list[Any]) -> None:
        self._unproven += items
        while len(self._unproven) >= _BLOCK or self.has_ended:
            block, self._unproven = self._unproven[:_BLOCK], self._unproven[_BLOCK:]
            self.proofs.append(Proof("order", self._blocks, digest(block), self.readers))
            self._blocks += 1
            if len(block) < _BLOCK:
                return


def seeded_generators(sampler: Any) -> dict[int, torch.Generator]:
    """The `generator` of each layer that has one, by the layer's depth."""
    found = {depth: getattr(layer, "generator", None) for depth, layer in enumerate(orders.layers(sampler))}
    return {
        depth: generator
        for depth, generator in found.items()
        if isinstance(generator, torch.Generator) and generator is not torch.default_generator
    }


def _copies(items: Iterable[Any]) -> list[Any]:
    """A batch sampler may fill one list again and again."""
    return [item[:] if type(item) is list else item for item in items]
