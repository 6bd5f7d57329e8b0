"""A walk through all that a model or a function reaches, which gives each object a digest."""

import functools
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from ray_torchsource._core.code import (
    CALL_METHODS,
    closure_of,
    effects_of,
    layers_of,
    reached_methods,
)
from ray_torchsource._core.held import attributes_of
from ray_torchsource._scoring.weights import unwrapped
from ray_torchsource._store.identity import kinds, libraries, preprocessors
from ray_torchsource._store.identity.bytecode import bytecode_digest, source_digest
from ray_torchsource._store.identity.digests import Digest, combined, hashed, named, of_weights, word
from ray_torchsource._store.identity.graphs import fx_contents
from ray_torchsource._store.identity.state import Call, State
from ray_torchsource._store.identity.tensors import content_digest
from ray_torchsource._store.identity.variables import Variables

T = TypeVar("T")

_MAX_DEPTH = 64
_MAX_OBJECTS = 100_000
_MAX_RECORDS = 20_000  # In one list or dict. Numbers and texts have no limit.
_MAX_UNSEEN = 8
_OBJECT_METHODS = ("__call__", "__getitem__", "__iter__", "__contains__", "__enter__", "__exit__")
_BUILT_IN_FUNCTIONS = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
    np.ufunc,
)
_LEFT_OUT = word("left out")
_NONE = word("None")


class Walk:
    """Digests objects by their code, settings and weights, and leaves their state out.

    Code that is met late can show that something met early is state. So `settle` repeats the walk until
    it learns nothing more. Each tensor is hashed once all the same.

    Attributes:
        unseen: What was met but not looked into, in words.
        code: The digests of the user's module classes, by a name such as "Net.forward".
    """

    def __init__(self, owner: str, *, knows_hooks: bool = True) -> None:
        """Starts a walk that knows no state yet.

        Args:
            owner: The start of each phrase in `unseen`, such as "the model's attribute".
            knows_hooks: False if a forward hook that the walk will not meet may fill a named container.
        """
        self._owner = owner
        self._state = State()
        self._variables = Variables(self._state, knows_hooks)
        # These and `_digests` hold each object too, so that no other can take its id.
        self._contents: dict[int, tuple[Any, str]] = {}
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        self._reads_weights = True
        self._start_over()

    def _start_over(self) -> None:
        self.unseen: list[str] = []
        self.code: dict[str, list[Digest]] = {}
        self._digests: dict[int, tuple[Any, Digest]] = {}
        self._state.forget_calls()
        self._class_labels: dict[type, str] = {}
        self._path: list[str] = []
        self._depth = 0
        self._preprocessor_depth = 0

    def settle(self, visit: Callable[[], T]) -> T:
        """The result of `visit`, which calls `digest`, once all state is known."""
        while True:
            self._start_over()
            known = self._state.size()
            result = visit()
            if self._state.size() == known:
                return result

    def learn_state(self, model: nn.Module) -> None:
        """Notes what a call of the model changes, without reading its weights."""
        self._reads_weights = False
        self.settle(lambda: self.digest(model))
        self._reads_weights = True

    def digest(self, value: Any) -> Digest:
        if (text := kinds.plain_text(value)) is not None:
            return word(text)
        if type(value) is Digest:
            return value
        if id(value) in self._digests:
            return self._digests[id(value)][1]
        if self._state.has(value) or kinds.is_irrelevant(type(value)):
            return _LEFT_OUT
        if issubclass(type(value), (*kinds.ARRAYS, bytes, bytearray)):
            return self._weights(value)
        is_too_many = len(self._digests) > _MAX_OBJECTS and not issubclass(type(value), nn.Module)
        if self._depth > _MAX_DEPTH or is_too_many:
            return self._not_seen(value)
        self._digests[id(value)] = (value, word(f"cycle to depth {self._depth}"))
        self._depth += 1
        digest = self._composite(value)
        self._depth -= 1
        self._digests[id(value)] = (value, digest)
        return digest

    def _composite(self, value: Any) -> Digest:
        cls = type(value)
        if cls is FunctionType:
            return self._function(value)
        if cls is MethodType:
            return self._method(value)
        if issubclass(cls, type):
            return self._class(value)
        if issubclass(cls, _BUILT_IN_FUNCTIONS):
            return self._built_in(value)
        if issubclass(cls, functools.partial):
            return self._partial(value)
        if issubclass(cls, (tuple, list, deque, set, frozenset, dict, types.MappingProxyType)):
            return self._container(value)
        if kinds.is_preprocessor(cls):
            return self._preprocessor(value)
        if self._preprocessor_depth and (column := preprocessors.column_values(value)) is not None:
            return combined("column", [self.digest(column)])
        if kinds.is_closed(cls):
            return self._not_seen(value)
        try:
            stand_in = self._stand_in(value)
        except Exception:  # A library's object that cannot say its content, for a reason of its own.
            return self._not_seen(value)
        if stand_in is not None:
            is_script = issubclass(cls, torch.jit.ScriptModule)  # Loading one changes its class.
            return combined("script" if is_script else cls.__name__, [self.digest(stand_in)])
        if issubclass(cls, nn.Module):
            return self._module(unwrapped(value))
        return self._object(value)

    def _stand_in(self, value: Any) -> Any:
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = (value, libraries.contents_of(value))
        return self._stand_ins[id(value)][1]

    def _not_seen(self, value: Any) -> Digest:
        kind = type(value).__name__
        if self._path:
            phrase = f"{self._owner} {'.'.join(self._path[:6])} ({kind})"
        else:
            phrase = self._owner.removesuffix("'s") + f" ({kind})"
        if phrase not in self.unseen and len(self.unseen) < _MAX_UNSEEN:
            self.unseen.append(phrase)
        return word(f"unseen {kind}")

    def _members(self, label: str, members: Mapping[str, Any]) -> Digest:
        """The digest of named values. One that is None or of no account is the same as an absent one."""
        digests = {}
        for name in sorted(members):
            if kinds.is_device_name(members[name]):
                continue
            self._path.append(name)
            digest = self.digest(members[name])
            self._path.pop()
            if digest not in (_LEFT_OUT, _NONE):
                digests[name] = digest
        return named(label, digests)

    # Data.

    def _weights(self, value: Any) -> Digest:
        if not self._reads_weights:
            return _LEFT_OUT
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return self.digest(value.tolist())
        if isinstance(value, torch.Tensor) and value.is_meta:
            return self._not_seen(value)
        if id(value) not in self._contents:
            try:
                self._contents[id(value)] = (value, content_digest(value))
            except (RuntimeError, TypeError):  # A kind of tensor that does not show its values.
                return self._not_seen(value)
        return of_weights(self._contents[id(value)][1])

    def _container(self, value: Any) -> Digest:
        if isinstance(value, dict | types.MappingProxyType):
            digest = self._mapping(value)
        elif isinstance(value, set | frozenset):
            digest = combined("set", sorted(map(self.digest, value), key=_in_any_version))
        elif kinds.SCALARS.issuperset(map(type, items := list(value))):
            digest = word(hashed(ascii(items)))
        elif len(items) > _MAX_RECORDS:
            digest = self._not_seen(value)
        else:
            digest = combined("sequence", map(self.digest, items))
        if kinds.is_users_class(type(value)) and attributes_of(value) is not None:
            return combined("subclass", [digest, self._object(value)])
        return digest

    def _mapping(self, value: Any) -> Digest:
        items = self._state.settings_in(value)
        if getattr(type(value), "default_factory", None) is not None:
            items = self._without_defaults(value, items)
        items = [(key, item) for key, item in items if not _is_device_item(key, item)]
        if len(items) > _MAX_RECORDS:
            is_plain = kinds.SCALARS.issuperset(type(half) for pair in items for half in pair)
            return word(hashed(*sorted(map(ascii, items)))) if is_plain else self._not_seen(value)
        pairs = [(self.digest(key), item) for key, item in items]
        if not isinstance(value, OrderedDict):  # A dict that was made from a set has the hash seed's order.
            pairs.sort(key=lambda pair: _in_any_version(pair[0]))
        return combined("mapping", [digest for key, item in pairs for digest in (key, self.digest(item))])

    def _without_defaults(self, value: Any, items: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """A `defaultdict`'s items, without those that merely reading it may have added."""
        if value.default_factory in (int, float, str, list, dict, set):
            return [(key, item) for key, item in items if not _is_empty(item)]
        return []

    # Code.

    def _function(self, function: FunctionType) -> Digest:
        if not kinds.is_users_function(function):
            return self._library_function(function)
        self._state.note_function(function)
        code = function.__code__
        by_bytecode = bytecode_digest(code)
        own = Digest(by_bytecode, source_digest(code) or by_bytecode)
        positional = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        defaults |= function.__kwdefaults__ or {}
        for name, value in defaults.items():
            self._state.note_argument(function.__name__, name, value)
        attributes = self._settings({n: v for n, v in vars(function).items() if not n.startswith("_")})
        settings = [
            self._members("defaults", defaults),
            self._members("variables", self._variables.named_by(function)),
            self._members("attributes", attributes),
        ]
        return combined("function", [own, *settings])

    def _library_function(self, function: FunctionType) -> Digest:
        closure = closure_of(function)
        if "__wrapped__" in vars(function):  # Of decorators such as `no_grad`, only this changes a result.
            wrapped = self.digest(vars(function)["__wrapped__"])
            casts = [word(str(held.fast_dtype)) for held in closure.values() if type(held) is torch.autocast]
            return combined("autocast", [wrapped, *casts]) if casts else wrapped
        name = f"{function.__module__}.{function.__qualname__}"
        if "<locals>" not in function.__qualname__:
            return word(name)
        effects = effects_of(function.__code__)
        changed = effects.rebound | {target.root for target in effects.filled}
        changed |= {target.root for target, _ in effects.defaults if not target.attributes}
        return self._members(name, {key: held for key, held in closure.items() if key not in changed})

    def _built_in(self, function: Any) -> Digest:
        name = getattr(function, "__qualname__", function.__name__)
        holder = getattr(function, "__self__", None)
        if issubclass(type(holder), kinds.CONTAINERS) and function.__name__ in ("append", "add", "extend"):
            self._state.add(holder)
        return combined(name, [self.digest(holder)])

    def _partial(self, partial: Any) -> Digest:
        function = self.digest(partial.func)
        for place, value in [*enumerate(partial.args), *partial.keywords.items()]:
            self._state.note_argument(getattr(partial.func, "__name__", ""), place, value)
        arguments = {str(position): value for position, value in enumerate(partial.args)} | partial.keywords
        # Unlike an attribute of None, an argument of None replaces a default.
        return combined(hashed(*sorted(arguments)), [function, self._members("partial", arguments)])

    def _method(self, method: MethodType) -> Digest:
        holder = method.__self__
        name = getattr(method.__func__, "__name__", "")
        function = self.digest(method.__func__)
        cls = type(holder)
        call = self._state.call_of(cls, (name,), with_named=False)
        is_ordinary = kinds.is_users_class(cls) and not issubclass(cls, nn.Module | type)
        is_ordinary = is_ordinary and not kinds.is_preprocessor(cls)
        if is_ordinary and call.methods and (kinds.is_closed(cls) or not call.hands_on_self):
            # A data module's `collate` says nothing of its folder or its number of workers.
            attributes = self._class_settings(cls, call) | (attributes_of(holder) or {})
            read = {key: value for key, value in attributes.items() if key in call.reads}
            return combined(
                "method", [self._methods(call.methods), self._members("", self._settings(read, call))]
            )
        self._state.named.add(name)
        return combined("method", [function, self.digest(holder)])

    def _class(self, cls: type) -> Digest:
        if not kinds.is_users_class(cls):
            return word(kinds.class_name(cls))
        call = self._state.call_of(cls, (*CALL_METHODS, *_OBJECT_METHODS))
        settings = self._settings(self._class_settings(cls, call), call)
        settings["fields"] = list(getattr(cls, "__dataclass_fields__", None) or getattr(cls, "_fields", ()))
        return combined(cls.__name__, [self._methods(call.methods), self._members("class", settings)])

    def _methods(self, methods: Iterable[tuple[str, FunctionType]]) -> Digest:
        """The digest of the user's own among these methods."""
        own = [(name, method) for name, method in methods if _is_written_by_user(method)]
        return combined(hashed(*[name for name, _ in own]), [self.digest(method) for _, method in own])

    # Objects.

    def _class_settings(self, cls: type, call: Call) -> dict[str, Any]:
        """The values in the body of a user's class that are read, or that are a dataclass's defaults."""
        wanted = call.reads | self._state.named | set(getattr(cls, "__dataclass_fields__", ()))
        settings = {}
        for base in filter(kinds.is_users_class, reversed(cls.__mro__)):
            for name in wanted & vars(base).keys():
                value = vars(base)[name]
                if not name.startswith("__") and not hasattr(type(value), "__get__"):
                    settings[name] = value
        return settings

    def _settings(self, attributes: dict[str, Any], call: Call | None = None) -> dict[str, Any]:
        return {
            str(name): value
            for name, value in attributes.items()
            if not self._state.has_attribute(name, value, call)
        }

    def _object(self, value: Any) -> Digest:
        cls = type(value)
        attributes = attributes_of(value)
        if cls is object:  # A sentinel.
            return word("object")
        if attributes is None or libraries.is_onnx_session(cls):
            return self._not_seen(value)
        if "__wrapped__" in attributes and not kinds.is_users_class(cls):  # Such as `lru_cache` or numba.
            return self.digest(attributes["__wrapped__"])
        call = self._state.call_of(cls, _OBJECT_METHODS)
        code = self._methods(call.methods)
        attributes = self._class_settings(cls, call) | libraries.without_bookkeeping(value, attributes)
        if not attributes and libraries.is_compiled_class(cls):
            return self._not_seen(value)
        return combined(kinds.class_name(cls), [code, self._members("", self._settings(attributes, call))])

    def _preprocessor(self, preprocessor: Any) -> Digest:
        cls = type(preprocessor)
        entries = preprocessors.users_methods(cls, self._state.named)
        call = self._state.call_of(cls, entries, with_named=False)
        digests = [self._methods(call.methods)]
        attributes = self._class_settings(cls, call) | preprocessors.settings_of(preprocessor)
        self._preprocessor_depth += 1
        digests.append(self._members("", self._settings(attributes, call)))
        self._preprocessor_depth -= 1
        if (built := preprocessors.class_built_by(preprocessor)) is not None:
            digests.append(self._construction(built))
        return combined(kinds.class_name(cls), digests)

    def _construction(self, cls: type) -> Digest:
        """The user's code that builds an instance, and the values in the class's body that it reads."""
        call = self._state.call_of(cls, ("__init__", "__post_init__"), with_named=False)
        # The constructor that `dataclass` writes differs between versions of Python.
        written = [pair for pair in call.methods if "__create_fn__" not in pair[1].__code__.co_qualname]
        code = self._methods(written)
        settings = self._settings(self._class_settings(cls, call), self._state.call_of(cls, CALL_METHODS))
        return combined("construction", [code, self._members("class", settings)])

    def _module(self, module: nn.Module) -> Digest:
        cls = type(module)
        if issubclass(cls, torch.jit.ScriptModule):  # It was inside a wrapper.
            return self.digest(module)
        is_graph = isinstance(module, torch.fx.GraphModule)
        call = Call([]) if is_graph else self._state.call_of(cls, CALL_METHODS)
        label = "graph" if is_graph else self._note_module_class(cls, call)
        hooks = [self._hooks(module._forward_pre_hooks), self._hooks(module._forward_hooks)]
        attributes = self._class_settings(cls, call) | libraries.without_bookkeeping(module, vars(module))
        members = self._settings(attributes, call) | module._parameters
        members |= {n: b for n, b in module._buffers.items() if not self._state.has_buffer(module, n, call)}
        children = libraries.children_of(module)
        digests = [self._members(hashed(*children), members | children), *hooks]
        if isinstance(module, torch.fx.GraphModule):
            digests.append(self.digest(fx_contents(module)))
        return combined(label, digests)

    def _hooks(self, hooks: dict[int, Any]) -> Digest:
        counted = [hook for hook in hooks.values() if not libraries.is_bookkeeping_hook(hook)]
        return combined("hooks", map(self.digest, counted))

    def _note_module_class(self, cls: type, call: Call) -> str:
        """Puts the user's code in a module's class into `code`, and returns a label for the class."""
        if cls in self._class_labels:
            return self._class_labels[cls]
        label = kinds.class_name(cls)
        # A function that defines a class makes a new one of that name each time, with its own closure.
        namesakes = sum(kinds.class_name(other) == label for other in self._class_labels)
        self._class_labels[cls] = f"{label} {namesakes}" if kinds.is_users_class(cls) else label
        remaining = [pair for pair in call.methods if _is_written_by_user(pair[1])]
        while remaining:
            names = [name for name, _ in remaining]
            entry = next((name for name in CALL_METHODS if name in names), names[0])
            reached = {entry} | {name for name, _ in reached_methods(cls, [entry])}
            digest = self._methods([pair for pair in remaining if pair[0] in reached])
            self.code.setdefault(f"{cls.__name__}.{entry}", []).append(digest)
            remaining = [pair for pair in remaining if pair[0] not in reached]
        return self._class_labels[cls]


def _in_any_version(digest: Digest) -> tuple[str, str]:
    return digest.by_source, digest.weights


def _is_device_item(key: Any, item: Any) -> bool:
    # The key is asked too, since a dict of labels may well have one called "cpu".
    return isinstance(key, str) and "device" in key.lower() and kinds.is_device_name(item)


def _is_empty(value: Any) -> bool:
    return type(value) in (int, float, str, list, dict, set) and not value


def _is_written_by_user(function: FunctionType) -> bool:
    """Whether the function is the user's, perhaps inside a library's decorators."""
    return any(map(kinds.is_users_function, layers_of(function)))
