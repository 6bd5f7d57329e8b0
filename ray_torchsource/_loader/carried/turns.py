"""Following an object's slots through its passes: what each changes, and what the user changes between."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ray_torchsource._loader.carried.slots import (
    AS_BUILT,
    GENERATOR,
    OTHER,
    REORDERED,
    SCALAR,
    STATE,
    Slot,
    StateSlot,
    Value,
    Values,
    find_slots,
    new_generators,
)

# A scalar that is put back only if the object's own `load_state_dict` changes it.
_IF_LOADED = "if loaded"
_KEPT_EPOCHS = 4


@dataclass(eq=False)
class Turn:
    """One pass over the object. Another may begin before it ends."""

    carried: "Carried"
    epoch: int
    beginning: Values
    interrupted_at: Values | None = None

    def go_on(self) -> None:
        """Call it before each use of the object. It undoes what a pass inside this one has done."""
        if self.interrupted_at is not None:
            self.carried.return_to(self)

    def end(self) -> None:
        """So that what the user assigns later is not taken for the pass's work."""
        self.carried.end(self)


class Carried:
    """Follows `root`, but for the objects in `apart`. Those in `stateful` have a `state_dict`."""

    def __init__(self, root: object, apart: Iterable[object] = (), stateful: Sequence[Any] = ()) -> None:
        self._root = root
        self._apart = list(apart)
        self._stateful = stateful
        self._slots: dict[str, Slot] | None = None
        self._changing: set[str] = set()  # Slots that a pass has changed.
        self._loaded: set[str] = set()  # Slots that a `load_state_dict` has changed.
        self._last: Values = {}  # As we last saw them.
        self._turn: Turn | None = None
        self._interrupted: list[Turn] = []
        # How each of the latest epochs began, and whether that is from another process.
        self._beginnings: dict[int, tuple[Values, bool]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_interrupted": []}

    def begin(self, epoch: int) -> Turn:
        """An epoch that has been begun before, as by a peek, begins as it did then."""
        if (outer := self._turn) is not None:
            outer.interrupted_at = self._chosen(self._look())
            self._interrupted.append(outer)
            self._turn = None
        self.go_to(epoch)
        self._turn = Turn(self, epoch, self.values())
        self._beginnings.pop(epoch, None)
        self._beginnings[epoch] = self._turn.beginning, False
        open_epochs = {turn.epoch for turn in self._interrupted}
        for old in [each for each in list(self._beginnings)[:-_KEPT_EPOCHS] if each not in open_epochs]:
            del self._beginnings[old]
        return self._turn

    def end(self, turn: Turn) -> None:
        if self._turn is turn:
            self._look()
            self._turn = None
        elif turn in self._interrupted:
            self._interrupted.remove(turn)

    def return_to(self, turn: Turn) -> None:
        values, turn.interrupted_at = turn.interrupted_at or {}, None
        if (inner := self._turn) is not None:
            inner.interrupted_at = self._chosen(self._look())
            self._interrupted.append(inner)
        if turn in self._interrupted:
            self._interrupted.remove(turn)
        self.restore(values, only_alike=True)
        self._beginnings = {epoch: at for epoch, at in self._beginnings.items() if epoch <= turn.epoch}
        self._turn = turn

    def go_to(self, epoch: int) -> None:
        if epoch in self._beginnings and self._turn is None:
            values, is_foreign = self._beginnings[epoch]
            self.restore(values, only_alike=not is_foreign)

    def beginning_of(self, epoch: int) -> Values:
        """Of an epoch that has not begun, the values as they are now."""
        return self._beginnings[epoch][0] if epoch in self._beginnings else self.values()

    def will_begin(self, epoch: int, values: Mapping[str, Any], *, only_alike: bool) -> None:
        """For a state from mid-epoch. The user may yet call `set_epoch`, which must not count twice."""
        self._beginnings = {epoch: ({path: Value(*value) for path, value in values.items()}, not only_alike)}

    def set_to(self, values: Mapping[str, Any], *, only_alike: bool) -> None:
        self.restore(values, only_alike=only_alike)
        self._beginnings = {}

    def generators_at(self, epoch: int) -> Values:
        self.go_to(epoch)
        return {path: value for path, value in self.values().items() if value.kind == GENERATOR}

    def adopt_generators(self, epoch: int, values: Values) -> None:
        """Sets the generators to another rank's."""
        self.go_to(epoch)
        self._look()
        for path, slot in self._find().items():
            if path in values:
                slot.write(values[path])
        self._last = self._read()
        self._beginnings.pop(epoch, None)

    def values(self) -> Values:
        """Every generator and state, and whatever else a pass has changed."""
        return self._chosen(self._look())

    def restore(self, values: Mapping[str, Any], *, only_alike: bool = False) -> None:
        """A list or a number is put back only where it was built alike, and with `only_alike` anything."""
        self._look()
        slots, given = self._find(), {path: Value(*value) for path, value in values.items()}
        for path, value in given.items():
            if path not in slots and value.kind == GENERATOR and path[1:].isidentifier():
                slots[path] = Slot(self._root, path[1:], is_late=True)
        fitting = {
            path: value
            for path, value in given.items()
            if path in slots
            and (value.built == slots[path].built or (not only_alike and value.kind in (GENERATOR, STATE)))
        }
        with self.loading():
            for path, value in fitting.items():
                if value.kind == STATE:
                    slots[path].write(value)
        # A state may tell the object to skip ahead. Its attributes, which come second, undo that.
        for path, slot in slots.items():
            if path not in given:
                if path in self._changing:
                    slot.reset()
            elif given[path].kind == _IF_LOADED and path in self._loaded:
                slot.write(given[path]._replace(kind=SCALAR))
            elif path in fitting and fitting[path].kind not in (_IF_LOADED, STATE):
                slot.write(fitting[path])
                self._changing.add(path)
        self._last = self._read()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """For calls of the objects' own `load_state_dict`."""
        before = self._look()
        yield
        self._last = self._read()
        self._loaded |= {path for path, value in self._last.items() if not value.is_like(before.get(path))}

    def note_loaded(self) -> None:
        """What has changed since the last look is the work of a `load_state_dict`, and not of the pass."""
        self._last = self._read()

    def _look(self) -> Values:
        """Reads all slots. Changes since the last look are the pass's if one is open, and else the user's."""
        slots = self._find()
        for name in new_generators(self._root, slots):
            if all(getattr(self._root, name) is not each for each in self._apart):
                slots[f".{name}"] = Slot(self._root, name, is_late=True)
                self._last[f".{name}"] = Value(0, SCALAR)
        now = self._read()
        changed = [path for path in self._last if not now[path].is_like(self._last[path])]
        if self._turn is not None:
            self._changing |= self._carried_over(changed, now)
        else:
            for path in changed:
                if now[path].kind in (REORDERED, AS_BUILT):  # As when the user's `set_epoch` shuffles it.
                    self._changing.add(path)
                else:
                    slots[path].rebase()
                    self._changing.discard(path)
                    now[path] = slots[path].read()
        self._last = now
        return now

    def _carried_over(self, changed: list[str], now: Values) -> set[str]:
        """Not what says that something has been loaded, since a new process has to load that again."""
        slots = self._find()
        has_loaded = any(now[path].kind == OTHER and slots[path].was_empty for path in changed)

        def is_a_count(path: str) -> bool:
            before, after = self._last[path].data, now[path].data
            if type(before) not in (int, float) or type(after) not in (int, float):
                return False
            return not has_loaded or after == before + 1

        flags = {path for path in changed if now[path].kind == SCALAR and not is_a_count(path)}
        # Without the flag that guards it, what has been made on first use cannot be taken back either.
        loaded = {path for path in changed if slots[path].was_empty and (flags or now[path].kind == OTHER)}
        return set(changed) - flags - {path for path in loaded if now[path].kind != STATE}

    def _chosen(self, values: Values) -> Values:
        chosen = {}
        for path, value in values.items():
            if value.kind in (GENERATOR, STATE) or (path in self._changing and value.kind != OTHER):
                chosen[path] = value
            elif value.kind == SCALAR and self._stateful:
                chosen[path] = value._replace(kind=_IF_LOADED)
        return chosen

    def _read(self) -> Values:
        return {path: slot.read() for path, slot in self._find().items()}

    def _find(self) -> dict[str, Slot]:
        """Lists the slots once. What they hold at that time counts as how the object was built."""
        if self._slots is None:
            self._slots = find_slots(self._root, self._apart)
            self._slots |= {f"state_dict {n}": StateSlot(owner) for n, owner in enumerate(self._stateful)}
        return self._slots
