"""What a function reads and changes, as plain values."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class Default(NamedTuple):
    """A constant that code assigns only where nothing is set, as in `if self.th is None: self.th = 0.5`."""

    text: str
    replaces: Literal["absent", "None", "false"]

    def stands_for(self, value: Any) -> bool:
        """Whether the value is this constant, or one that the code replaces with it."""
        if value is None:
            return self.replaces != "absent" or self.text == "None"
        if type(value) not in (bool, int, float, complex, str, bytes, tuple, list, dict, set):
            return False
        return ascii(value) == self.text or (self.replaces == "false" and not value)


class Key(NamedTuple):
    """A dict's key that is written in the code, with its default if the code only gives it one."""

    name: str
    default: Default | None = None


class Reference(NamedTuple):
    """How code reaches an object: `self.stats["seen"]` is the parameter `self`, then `("stats",)`."""

    root: str
    is_parameter: bool  # Or else a global, or a variable of an enclosing function.
    attributes: tuple[str, ...] = ()
    is_direct: bool = True  # Not through a local variable, which may hold a copy of a tensor.
    # Where it goes into a container: after how many attributes, and by which key, if that is known.
    item: tuple[int, Key | None] | None = None

    @property
    def name(self) -> str:
        return (self.root, *self.attributes)[-1]

    @property
    def is_item(self) -> bool:
        """Whether it leads to something inside the container that `name` names."""
        return self.item is not None and self.item[0] == len(self.attributes)

    @property
    def key(self) -> Key | None:
        """The key of that container under which it stays. None if it may be anywhere in it."""
        return self.item[1] if self.item is not None and self.is_item else None

    def at(self, key: Key | None) -> "Reference":
        """An item of this object. Only the outermost key is kept: `cfg["a"]["b"]` is under "a"."""
        return self if self.is_item else self._replace(item=(len(self.attributes), key))


class Read(NamedTuple):
    """One use of a name: `options.sizes["crop"]` has the attributes `("sizes",)` and the key "crop"."""

    root: str
    is_parameter: bool
    attributes: tuple[str, ...]
    key: str | None


@dataclass
class Effects:
    """What one function does, with the functions and comprehensions that are written inside it."""

    parameters: tuple[str, ...]
    reads: set[Read] = field(default_factory=set)
    # The names of all attributes that it reads, on any object.
    attributes: set[str] = field(default_factory=set)
    # (object, attribute) for each assignment. The object is None where the function made it.
    assigned: set[tuple[Reference | None, str]] = field(default_factory=set)
    # The attributes that it assigns but keeps the content of, as in `self.mean = self.mean.to(device)`.
    moved: set[str] = field(default_factory=set)
    # The names that it assigns after `global` or `nonlocal`.
    rebound: set[str] = field(default_factory=set)
    # The attributes and variables that it gives a default. Those are not in `assigned` or `rebound`.
    defaults: set[tuple[Reference, Default]] = field(default_factory=set)
    # What it changes if that is a list, dict or set; and what it changes even if that is a tensor.
    filled: set[Reference] = field(default_factory=set)
    written: set[Reference] = field(default_factory=set)
    called: set[str] = field(default_factory=set)
    # (the called function's name, position or keyword, argument).
    passed: set[tuple[str, int | str, Reference]] = field(default_factory=set)

    def is_self(self, reference: Reference | Read) -> bool:
        """Whether the reference starts at the first parameter."""
        return reference.is_parameter and self.parameters[:1] == (reference.root,)

    @functools.cached_property
    def own_attributes(self) -> set[str]:
        """The attributes that a method reads on `self`."""
        return {read.attributes[0] for read in self.reads if self.is_self(read) and read.attributes}

    @functools.cached_property
    def hands_on_self(self) -> bool:
        """Whether a method gives `self` to other code, as `super()` and `helper(self)` do."""
        return any(
            read.root == "super" or (self.is_self(read) and not read.attributes) for read in self.reads
        )
