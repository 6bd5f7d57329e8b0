"""Reading a function's effects from its bytecode."""

import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any, Literal, NamedTuple

from ray_torchsource._core.code.effects import Default, Effects, Key, Read, Reference
from ray_torchsource._core.code.instructions import JUMPS

_FILLING_METHODS = frozenset(
    [
        "add",
        "append",
        "appendleft",
        "clear",
        "discard",
        "extend",
        "extendleft",
        "insert",
        "move_to_end",
        "pop",
        "popitem",
        "popleft",
        "remove",
        "reverse",
        "rotate",
        "setdefault",
        "sort",
        "subtract",
        "update",
        "__setitem__",
        "__delitem__",
    ]
)
_FILLING_FUNCTIONS = frozenset(
    ["heappush", "heappop", "heappushpop", "heapreplace", "insort", "shuffle", "setitem"]
)
# What these return is, or leads to, a piece of the object that they were given.
_VIEWING_METHODS = frozenset(
    ["get", "items", "values", "setdefault", "children", "modules", "named_children", "named_modules"]
)
_VIEWING_FUNCTIONS = frozenset(["enumerate", "reversed", "zip", "type"])
_MOVING_METHODS = frozenset(["to", "cuda", "cpu", "eval", "contiguous"])
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_WITHOUT_RESULT = ("POP_", "JUMP", "STORE_", "DELETE_", "END_", "LIST_", "SET_", "DICT_", "MAP_", "GET_ITER")
_IGNORED = ("NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "MAKE_CELL", "COPY_FREE_VARS", "TO_BOOL")
_ENDS_OF_FLOW = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


@functools.lru_cache(maxsize=4096)
def effects_of(code: CodeType) -> Effects:
    """The effects of a function's code. The result is shared, so it must not be changed."""
    effects = Effects(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    names = {name: Reference(name, is_parameter=False) for name in code.co_freevars}
    names |= {name: Reference(name, is_parameter=True) for name in effects.parameters}
    _Reader(code, names, effects).read()
    return effects


class _Step(NamedTuple):
    """An instruction, in a form that is the same in every version of Python."""

    operation: str
    argument: Any
    growth: int  # Of the stack.
    instruction: dis.Instruction


def _steps(code: CodeType) -> Iterator[_Step]:
    for instruction in dis.get_instructions(code):
        operation = instruction.opname.replace("_BORROW", "").replace("_CHECK", "")
        argument = instruction.argval
        if instruction.opcode in dis.hasconst:
            argument = code.co_consts[instruction.arg or 0]
        if operation.count("_FAST") == 2:  # Two instructions in one, from Python 3.13.
            for verb, name in zip(operation.split("_")[::2], argument, strict=True):
                yield _Step(f"{verb}_FAST", name, 0, instruction)
            continue
        if operation == "BINARY_OP" and instruction.argrepr == "[]":
            operation = "BINARY_SUBSCR"
        if operation == "LOAD_SMALL_INT":
            operation = "LOAD_CONST"
        if operation in _IGNORED:
            yield _Step("NOP", None, 0, instruction)
            continue
        growth = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        yield _Step(operation, argument, growth, instruction)


class _Unset(NamedTuple):
    """What a branch knows: after `if self.th is None:`, that `self.th` is None."""

    target: Reference
    kind: Literal["absent", "None", "false"]


@dataclass(frozen=True)
class _Constant:
    """A value that is written in the code."""

    value: Any
    unset: frozenset[_Unset] = frozenset()  # What the branch that it is written in knows.
    is_certain: bool = True  # False for one of several values, as in `"a" if x else "b"`.


@dataclass(frozen=True)
class _Exists:
    """What `hasattr` returns."""

    attribute: Reference


class _Branch(NamedTuple):
    """One way to arrive at an instruction."""

    stack: list[Any]
    unset: frozenset[_Unset]


@dataclass(frozen=True)
class _Moved:
    """An object as a method such as `to` returns it."""

    original: Reference


class _Reader:
    """Goes once through a code object, and tracks where each value on the stack came from.

    The stack holds a `Reference`, a `_Constant`, a `_Moved`, an `_Exists`, or None for any other value.
    """

    def __init__(self, code: CodeType, names: dict[str, Reference], effects: Effects) -> None:
        self._code = code
        self._names = names
        self._effects = effects
        self._stack: list[Any] = []
        self._keywords: tuple[str, ...] = ()
        self._unset: frozenset[_Unset] = frozenset()

    def read(self) -> None:
        steps = list(_steps(self._code))
        jumps: dict[int, list[_Branch]] = {}
        is_reached = True
        for position, step in enumerate(steps):
            instruction = step.instruction
            branches = jumps.get(instruction.offset, [])
            if is_reached:
                branches = [*branches, _Branch(self._stack, self._unset)]
            self._join(branches or [_Branch([], frozenset())])
            if instruction.opcode in JUMPS:
                jumps.setdefault(instruction.argval, []).append(self._jump(step))
            if step.operation in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF"):
                self._load(step, steps[position + 1 : position + 12])
            else:
                self._apply(step)
            is_reached = step.operation not in _ENDS_OF_FLOW
        for inner in self._code.co_consts:
            if type(inner) is CodeType:
                shared = {name: self._names[name] for name in inner.co_freevars if name in self._names}
                _Reader(inner, shared, self._effects).read()

    def _jump(self, step: _Step) -> _Branch:
        """The branch that jumps. If the jump tests a reference, one branch learns that it is unset."""
        growth = dis.stack_effect(step.instruction.opcode, step.instruction.arg, jump=True)
        branch = _Branch(self._stack[: len(self._stack) + growth], self._unset)
        condition = step.operation.partition("_IF_")[2].removesuffix("_OR_POP")
        tested = self._stack[-1] if self._stack else None
        if isinstance(tested, Reference) and condition in ("NONE", "NOT_NONE"):
            unset = _Unset(tested, "None")
        elif isinstance(tested, Reference) and condition in ("TRUE", "FALSE"):
            unset = _Unset(tested, "false")
        elif isinstance(tested, _Exists) and condition in ("TRUE", "FALSE"):
            unset = _Unset(tested.attribute, "absent")
        else:
            return branch
        if condition in ("NONE", "FALSE"):
            return branch._replace(unset=self._unset | {unset})
        self._unset |= {unset}
        return branch

    def _join(self, branches: list[_Branch]) -> None:
        """Goes on from the last of these branches, and keeps only what holds in all of them."""
        self._stack = branches[-1].stack
        self._unset = frozenset.intersection(*[branch.unset for branch in branches])
        if self._stack:
            for branch in branches[:-1]:
                self._stack[-1] = _either(self._stack[-1], branch.stack[-1] if branch.stack else None)

    def _pop(self, count: int = 1) -> list[Any]:
        # An exception's handler starts with values that no instruction has pushed.
        values = [self._stack.pop() if self._stack else None for _ in range(count)]
        return values[::-1]

    def _load(self, step: _Step, following: list[_Step]) -> None:
        name = step.argument
        reference = self._names.get(name)
        if step.operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            reference = Reference(name, is_parameter=False)
        elif step.operation == "LOAD_FAST" and name in self._code.co_cellvars + self._code.co_freevars:
            reference = None  # The cell itself, on its way into a closure.
        if step.growth == 2:  # It makes room for a call too.
            self._stack.append(None)
        self._stack.append(reference)
        if reference is None or not reference.is_direct:
            return
        following = [later for later in following if later.operation != "NOP"]
        attributes = []
        while following and following[0].operation in _ATTRIBUTE_LOADS:
            attributes.append(following.pop(0).argument)
        key = None
        match [(later.operation, later.argument) for later in following[:2]]:
            # `cfg["calls"] += 1` starts by copying the dict and the key.
            case [("LOAD_CONST", str(text)), ("BINARY_SUBSCR" | "STORE_SUBSCR", _) | ("COPY", 2)]:
                key = text
        self._effects.reads.add(Read(name, reference.is_parameter, tuple(attributes), key))

    def _apply(self, step: _Step) -> None:
        match step.operation:
            case "NOP":
                pass
            case "LOAD_CONST":
                self._stack.append(_Constant(step.argument, self._unset))
            case "LOAD_ATTR" | "LOAD_METHOD":
                self._stack += [self._attribute(self._pop()[0], step.argument)] * (1 + step.growth)
            case "LOAD_SUPER_ATTR":
                self._pop(3)
                self._stack += [self._attribute(None, step.argument)] * (3 + step.growth)
            case "BINARY_SUBSCR":
                self._stack.append(_item(*self._pop(2)))
            case "BINARY_SLICE":
                self._stack.append(_item(self._pop(3)[0]))
            case "STORE_SUBSCR":
                value, holder, key = self._pop(3)
                self._write(_item(holder, key, _default(_item(holder, key), value)))
            case "STORE_SLICE":
                self._write(self._pop(4)[1])
            case "DELETE_SUBSCR":
                self._write(_item(*self._pop(2)))
            case "STORE_ATTR":
                value, holder = self._pop(2)
                self._assign(holder, step.argument, value)
            case "DELETE_ATTR":
                self._assign(self._pop()[0], step.argument)
            case "STORE_GLOBAL":
                self._rebind(step.argument, self._pop()[0])
            case "STORE_FAST" | "STORE_DEREF":
                self._store(step.argument, self._pop()[0])
            case "COPY":
                values = self._pop(step.argument)
                self._stack += [*values, values[0]]
            case "SWAP":
                values = self._pop(step.argument)
                self._stack += [values[-1], *values[1:-1], values[0]]
            case "FOR_ITER" | "UNPACK_SEQUENCE":
                self._stack += [_item(self._pop()[0])] * (1 + step.growth)
            case "BUILD_STRING":
                # Of f"{prefix}cache", the name that it has with an empty prefix.
                pieces = [piece.value for piece in self._pop(step.argument) if isinstance(piece, _Constant)]
                self._stack.append(_Constant("".join(map(str, pieces)), is_certain=False))
            case "KW_NAMES":
                self._keywords = step.argument
            case "CALL_KW":
                self._keywords = getattr(self._pop()[0], "value", ())
                self._call(step.argument)
            case "CALL":
                self._call(step.argument)
            case _:
                self._apply_other(step)

    def _apply_other(self, step: _Step) -> None:
        if step.growth > 0:
            self._stack += [None] * step.growth
            return
        self._pop(-step.growth)
        if self._stack and not step.operation.startswith(_WITHOUT_RESULT):
            self._stack[-1] = None

    def _attribute(self, holder: Any, name: str) -> Reference | None:
        self._effects.attributes.add(name)
        if not isinstance(holder, Reference):
            return None
        return holder._replace(attributes=(*holder.attributes, name))

    def _store(self, name: str, value: Any) -> None:
        known = self._names.get(name)
        if name in self._code.co_freevars and known == Reference(name, is_parameter=False):
            self._rebind(name, value)
        elif isinstance(value, Reference):
            self._names[name] = _either(value._replace(is_direct=False), known)
        elif known is not None and known.is_parameter and known.is_direct:
            # After `seen = seen or []`, it may still be the caller's object.
            self._names[name] = known._replace(is_direct=False)
        else:
            self._names.pop(name, None)

    def _rebind(self, name: str, value: Any) -> None:
        variable = Reference(name, is_parameter=False)
        if default := _default(variable, value):
            self._effects.defaults.add((variable, default))
        elif not _is_moved(variable, value):
            self._effects.rebound.add(name)

    def _assign(self, holder: Any, name: str, value: Any = None) -> None:
        if not isinstance(holder, Reference):
            self._effects.assigned.add((None, name))
            return
        attribute = holder._replace(attributes=(*holder.attributes, name))
        if default := _default(attribute, value):
            self._effects.defaults.add((attribute, default))
        elif _is_moved(attribute, value):
            self._effects.moved.add(name)
        else:
            self._effects.assigned.add((holder, name))

    def _fill(self, target: Any) -> None:
        if isinstance(target, Reference):
            self._effects.filled.add(target)

    def _write(self, target: Any) -> None:
        self._fill(target)
        if isinstance(target, Reference) and target.is_direct:
            self._effects.written.add(target)
            if target.attributes[-1:] == ("data",):  # A tensor's `data` is the tensor's own memory.
                self._effects.written.add(target._replace(attributes=target.attributes[:-1]))

    def _call(self, count: int) -> None:
        arguments = self._pop(count)
        callees = [value for value in self._pop(2) if isinstance(value, Reference)]
        keywords = self._keywords
        self._keywords = ()
        if not callees:
            self._stack.append(None)
            return
        callee = callees[0]
        self._effects.called.add(callee.name)
        places: list[int | str] = [*range(count - len(keywords)), *keywords]
        for place, argument in zip(places, arguments, strict=False):
            if isinstance(argument, Reference):
                self._effects.passed.add((callee.name, place, argument))
        if callee.attributes[-1:] == ("update",) and keywords and len(keywords) == count:
            holder = callee._replace(attributes=callee.attributes[:-1])
            self._effects.filled |= {holder.at(Key(keyword)) for keyword in keywords}
            self._stack.append(None)
        else:
            self._stack.append(self._known_call(callee, arguments))

    def _known_call(self, callee: Reference, arguments: list[Any]) -> Reference | _Moved | _Exists | None:
        """Notes what a well-known function or method changes, and returns what it gives."""
        name = callee.name
        first, second, *_ = [*arguments, None, None]
        if name in _FILLING_FUNCTIONS:
            self._fill(first)
        if not callee.attributes:
            if name == "setattr" and isinstance(second, _Constant):
                self._assign(first, str(second.value))
            if name == "getattr" and isinstance(second, _Constant):
                return self._attribute(first, str(second.value))
            if name == "hasattr" and isinstance(first, Reference) and isinstance(second, _Constant):
                return _Exists(first._replace(attributes=(*first.attributes, str(second.value))))
            if name in _VIEWING_FUNCTIONS and isinstance(first, Reference):
                return first
            return None
        holder = callee._replace(attributes=callee.attributes[:-1])
        if name in _MOVING_METHODS:
            return _Moved(holder)
        if name in ("register_buffer", "__setattr__") and isinstance(first, _Constant):
            self._assign(holder, str(first.value))
        elif name == "setdefault" and isinstance(second, _Constant) and second.is_certain:
            self._fill(_item(holder, first, Default(ascii(second.value), "absent")))
        elif name in ("setdefault", "pop", "__setitem__", "__delitem__"):
            self._fill(_item(holder, first))
        elif name in _FILLING_METHODS:
            self._fill(holder)
        elif name.endswith("_") and not name.startswith(("_", "requires_grad")):  # torch's in-place methods.
            self._write(holder)
        return _item(holder, first) if name in _VIEWING_METHODS else None


def _item(holder: Any, key: Any = None, default: Default | None = None) -> Reference | None:
    """What `holder[key]` refers to, for two values on the stack."""
    if not isinstance(holder, Reference):
        return None
    if isinstance(key, _Constant) and key.is_certain and type(key.value) is str:
        return holder.at(Key(key.value, default))
    return holder.at(None)


def _default(target: Reference | None, value: Any) -> Default | None:
    """The default that assigning `value` gives, if it is a constant and the target is known to be unset."""
    if not isinstance(value, _Constant):
        return None
    kinds = [unset.kind for unset in value.unset if unset.target == target]
    return Default(ascii(value.value), min(kinds)) if kinds else None


def _is_moved(target: Reference, value: Any) -> bool:
    return isinstance(value, _Moved) and _is_same_but_for_keys(target, value.original)


def _is_same_but_for_keys(first: Reference, second: Reference) -> bool:
    return first._replace(item=None) == second._replace(item=None)


def _either(value: Any, other: Any) -> Any:
    """What is known of a value that is `other` if the code took another branch."""
    if value is other:
        return value
    for constant, reference in [(value, other), (other, value)]:
        if isinstance(constant, _Constant) and _default(reference, constant):  # As in `self.th or 0.5`.
            unset = frozenset(unset for unset in constant.unset if unset.target == reference)
            return replace(constant, unset=unset, is_certain=False)
    if isinstance(value, _Constant):
        return _Constant(value.value, is_certain=False)
    is_both = isinstance(value, Reference) and isinstance(other, Reference)
    if is_both and value != other and _is_same_but_for_keys(value, other):
        return value._replace(item=(len(value.attributes), None))
    return value
