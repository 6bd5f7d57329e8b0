"""State: the variables, attributes and containers that a call changes, and that are therefore no settings."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch

from ray_torchsource._core.code import (
    Default,
    Effects,
    Key,
    Reference,
    effects_of,
    layers_of,
    reached_methods,
)
from ray_torchsource._store.identity.kinds import ARRAYS, CONTAINERS, is_users_class


@dataclass
class Changes:
    """The names that code changes, by how it changes them."""

    assigned: set[str] = field(default_factory=set)
    # These two are settings, except for the default itself, and for the keys that are filled.
    defaults: set[tuple[str, Default]] = field(default_factory=set)
    filled: dict[str, set[Key | None]] = field(default_factory=dict)  # None stands for any key.
    written: set[str] = field(default_factory=set)

    def fill(self, target: Reference) -> None:
        self.filled.setdefault(target.name, set()).add(target.key)

    def covers(self, name: str, value: Any) -> bool:
        """Whether the value that has this name is assigned or overwritten."""
        if name in self.assigned:
            return True
        if name in self.written and issubclass(type(value), ARRAYS):
            return True
        return any(name == target and default.stands_for(value) for target, default in self.defaults)

    def __len__(self) -> int:
        keys = sum(map(len, self.filled.values()))
        return len(self.assigned) + len(self.defaults) + keys + len(self.written)


@dataclass
class Call:
    """What a call of one class's instances reaches, reads on `self`, and changes on `self`."""

    methods: list[tuple[str, FunctionType]]
    changes: Changes = field(default_factory=Changes)
    reads: set[str] = field(default_factory=set)
    hands_on_self: bool = False


class State:
    """What the code that a walk has met so far changes. It only grows."""

    def __init__(self) -> None:
        # The attributes that the user's code reads on objects other than `self`. Some are methods.
        self.named: set[str] = set()
        self._attributes = Changes()  # Of any object.
        self._variables = Changes()
        # The keys that a function fills in what it is given, by (its name, parameter's name or position).
        self._filled_parameters: dict[tuple[str, int | str], set[Key | None]] = {}
        # By id, since a container that is filled under one name may be read under another.
        self._containers: dict[int, Any] = {}
        self._dicts: dict[int, tuple[Any, set[Key]]] = {}  # Those of which only some keys are filled.
        self._calls: dict[tuple[type, tuple[str, ...]], Call] = {}

    def size(self) -> int:
        changes = len(self._attributes) + len(self._variables)
        parameters = sum(map(len, self._filled_parameters.values()))
        keys = sum(len(keys) for _, keys in self._dicts.values())
        return changes + parameters + keys + len(self.named) + len(self._containers)

    def note_function(self, function: FunctionType) -> None:
        """Notes what one of the user's functions changes, other than attributes of `self`."""
        effects = effects_of(function.__code__)
        is_method = effects.parameters[:1] == ("self",)
        self._variables.assigned |= effects.rebound
        self.named |= effects.attributes - (effects.own_attributes if is_method else set())
        for read in effects.reads:
            self.named.update(read.attributes[1:])
        for holder, name in effects.assigned:
            if holder is not None and not (is_method and _is_self(effects, holder)):
                self._attributes.assigned.add(name)
        for target, default in effects.defaults:
            if not target.attributes:
                self._variables.defaults.add((target.name, default))
            elif not (is_method and _is_own_attribute(effects, target) and target.is_direct):
                self._attributes.defaults.add((target.name, default))
        for target in effects.written:
            if not target.attributes and not target.is_parameter:
                self._variables.written.add(target.root)
            elif target.attributes and not (is_method and _is_own_attribute(effects, target)):
                self._attributes.written.add(target.name)
        for target in self._filled_by(effects):
            if target.attributes:
                if not (is_method and _is_own_attribute(effects, target)):
                    self._attributes.fill(target)
            elif target.is_parameter:
                position = effects.parameters.index(target.root) - is_method
                for place in (target.root, position):
                    self._filled_parameters.setdefault((function.__name__, place), set()).add(target.key)
            else:
                self._variables.fill(target)

    def call_of(self, cls: type, entries: tuple[str, ...], *, with_named: bool = True) -> Call:
        """What these methods reach, with those that the user's code may call on such an object."""
        if (cls, entries) not in self._calls:
            others = self.named - {"__init__", "__new__"} if with_named else set()
            self._calls[cls, entries] = self._note_call(cls, {*entries, *others})
        return self._calls[cls, entries]

    def forget_calls(self) -> None:
        """Has each call worked out anew, with all that has been noted since."""
        self._calls.clear()

    def _note_call(self, cls: type, entries: Iterable[str]) -> Call:
        """Notes what a call of these methods changes in other objects, and returns the rest."""
        call = Call(reached_methods(cls, entries))
        for _, method in call.methods:
            for layer in layers_of(method):
                self._note_method(effects_of(layer.__code__), call)
        for base in cls.__mro__:
            cached = [
                name for name, member in vars(base).items() if type(member) is functools.cached_property
            ]
            call.changes.assigned.update(cached)
        return call

    def _note_method(self, effects: Effects, call: Call) -> None:
        call.reads |= effects.own_attributes
        call.hands_on_self |= effects.hands_on_self
        for holder, name in effects.assigned:
            if holder is not None and effects.is_self(holder):
                changes = call.changes if _is_self(effects, holder) else self._attributes
                changes.assigned.add(name)
        for target, default in effects.defaults:
            if effects.is_self(target):
                is_own = _is_own_attribute(effects, target) and target.is_direct
                changes = call.changes if is_own else self._attributes
                changes.defaults.add((target.name, default))
        for target in self._filled_by(effects) | effects.written:
            if effects.is_self(target) and target.attributes:
                changes = call.changes if len(target.attributes) == 1 else self._attributes
                changes.fill(target)
                if target in effects.written:
                    changes.written.add(target.name)

    def _filled_by(self, effects: Effects) -> set[Reference]:
        handed_on = {
            argument.at(key)
            for name, place, argument in effects.passed
            for key in self._filled_parameters.get((name, place), ())
        }
        return effects.filled | handed_on

    def note_argument(self, function_name: str, parameter: int | str, value: Any) -> None:
        """Notes what the function changes in a container that it is given by this position or keyword."""
        self._note_filled(value, self._filled_parameters.get((function_name, parameter), ()))

    def _note_filled(self, value: Any, keys: Iterable[Key | None]) -> None:
        for key in keys:
            if key is not None and issubclass(type(value), dict):
                self._dicts.setdefault(id(value), (value, set()))[1].add(key)
            else:
                self.add(value)

    def settings_in(self, mapping: Any) -> list[tuple[Any, Any]]:
        """A dict's items, without those that a call changes."""
        items = list(mapping.items())
        if id(mapping) in self._dicts:
            for key in self._dicts[id(mapping)][1]:
                items = [(name, item) for name, item in items if not _is_changed_item(key, name, item)]
        return items

    def add(self, value: Any) -> None:
        if issubclass(type(value), CONTAINERS):
            self._containers[id(value)] = value

    def has(self, value: Any) -> bool:
        """Whether this is a container with nothing but state in it."""
        return id(value) in self._containers or (id(value) in self._dicts and not self.settings_in(value))

    def has_keys_of(self, mapping: Any) -> bool:
        """Whether a call changes some of this dict's keys."""
        return id(mapping) in self._dicts

    def has_variable(self, name: str, value: Any) -> bool:
        return self._has_named(name, value, self._variables)

    def has_attribute(self, name: str, value: Any, call: Call | None = None) -> bool:
        is_own_state = call is not None and self._has_named(name, value, call.changes)
        return self._has_named(name, value, self._attributes) or is_own_state

    def _has_named(self, name: str, value: Any, changes: Changes) -> bool:
        if changes.covers(name, value):
            self.add(value)
            return True
        self._note_filled(value, changes.filled.get(name, ()))
        return self.has(value)

    def has_buffer(self, module: torch.nn.Module, name: str, call: Call) -> bool:
        """Whether a buffer is a cache or a counter, and not a weight that training updates in `forward`."""
        buffer = module._buffers[name]
        if buffer is None or not self.has_attribute(name, buffer, call):
            return False
        if name in module._non_persistent_buffers_set:
            return True
        if buffer.numel() == 1 and not buffer.is_floating_point():
            return True
        if "training" in call.reads:  # Running statistics and codebooks stand still in a scoring job.
            return False
        return name in call.changes.assigned or (
            name in call.changes.written and is_users_class(type(module))
        )


def _is_changed_item(key: Key, name: Any, item: Any) -> bool:
    is_named = isinstance(name, str) and name == key.name
    return is_named and (key.default is None or key.default.stands_for(item))


def _is_self(effects: Effects, reference: Reference) -> bool:
    # `for layer in self.children()` gives a reference to `self` too, but not a direct one.
    return effects.is_self(reference) and not reference.attributes and reference.is_direct


def _is_own_attribute(effects: Effects, reference: Reference) -> bool:
    return effects.is_self(reference) and len(reference.attributes) == 1
