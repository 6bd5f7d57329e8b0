"""The identities of a model, a function, a dataset and plain settings."""

import functools
import inspect
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from ray_torchsource._core.held import attributes_of
from ray_torchsource._datasets.keyed import own_settings
from ray_torchsource._scoring.weights import unwrapped
from ray_torchsource._store.identity import kinds
from ray_torchsource._store.identity.digests import Digest, combined, hashed, named, word
from ray_torchsource._store.identity.value import WEIGHTS, Identity, Part
from ray_torchsource._store.identity.walk import Walk

# Further classes share one part, so that a folder's record stays small.
_MAX_CODE_PARTS = 12
_TRANSFORMS = ("transform", "target_transform", "transforms", "loader")


def of_model(module: nn.Module) -> Identity:
    """A model's weights, its modules with their settings and hooks, and the user's code in them."""
    model = unwrapped(module) if isinstance(module, nn.Module) else module
    walk = Walk("the model's attribute")
    digest = walk.settle(lambda: walk.digest(model))
    parts = [
        _part(WEIGHTS, word(digest.weights)),
        _part("the model's modules or their attributes", digest._replace(weights="")),
    ]
    code = [(name, combined(name, digests)) for name, digests in walk.code.items()]
    parts += [_part(f"the code of {name}", digest) for name, digest in code[:_MAX_CODE_PARTS]]
    if others := dict(code[_MAX_CODE_PARTS:]):
        parts.append(_part("the code of the model's inner modules", named("code", others)))
    return Identity(tuple(parts), tuple(walk.unseen))


def of_function(name: str, function: Any, *, model: nn.Module | None = None) -> Identity:
    """The code and settings of a function, or of any other object, as one part.

    Args:
        name: The argument that it was passed as, such as "postprocess".
        function: The function, or None.
        model: The job's model. With it, a list or dict of tensors that the function names counts unless
            the model's code or hooks fill it. Without it, nothing tells such tensors from a hook's
            activations, so they are left out.
    """
    if function is None:
        return Identity((_part(name, word("none")),))
    walk = Walk(f"{name}'s", knows_hooks=model is not None)
    if model is not None:
        walk.learn_state(model)
    digest = walk.settle(lambda: walk.digest(function))
    part = _part(name, _with_module_code(digest, walk), _function_name(function))
    return Identity((part,), tuple(walk.unseen))


def of_dataset(dataset: Any) -> Identity:
    """A dataset's transforms and our own datasets' settings. Never its data, place, length or class."""
    sources = list(_sources(dataset, ()))
    walk = Walk("the dataset's")

    def transforms_of_sources() -> list[Digest]:
        layers = [[_transforms(layer) for layer in source] for source in sources]
        return [walk.digest([transforms for transforms in source if transforms]) for source in layers]

    # Equal ones count once, so that a job can grow by another part of the same kind.
    distinct = dict.fromkeys(walk.settle(transforms_of_sources))
    parts = [_part("the dataset's transform", _with_module_code(combined("sources", distinct), walk))]
    settings: dict[str, dict[Digest, None]] = {}
    for source in sources:
        for name, value in own_settings(source[-1]).items():
            settings.setdefault(name, {})[_setting(value, walk.unseen)] = None
    parts += [_part(f"the dataset's {name}", combined(name, values)) for name, values in settings.items()]
    return Identity(tuple(parts), tuple(walk.unseen))


def of_settings(**values: Any) -> Identity:
    """One part for each plain value, named by its keyword. A list is the same as a tuple."""
    walk = Walk("the setting")
    parts = [_part(name, walk.digest(value)) for name, value in values.items()]
    return Identity(tuple(parts), tuple(walk.unseen))


def _part(name: str, digest: Digest, detail: str = "") -> Part:
    by_bytecode = hashed(digest.by_bytecode, digest.weights)
    by_source = hashed(digest.by_source, digest.weights)
    return Part(name, by_bytecode, by_source, detail)


def _with_module_code(digest: Digest, walk: Walk) -> Digest:
    code = {name: combined(name, digests) for name, digests in walk.code.items()}
    return combined("with code", [digest, named("code", code)])


def _function_name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.isroutine(function) or inspect.isclass(function):
        return str(getattr(function, "__name__", "a function"))
    return type(function).__name__


def _sources(dataset: Any, wrappers: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Each dataset that wraps no other, after the `Subset`, `ConcatDataset` and the like around it."""
    layers = (*wrappers, dataset)
    attributes = attributes_of(dataset) or {}
    held = [attributes.get("dataset")]
    several = attributes.get("datasets")
    if isinstance(several, dict):
        held += several.values()
    elif isinstance(several, list | tuple):
        held += several
    if kinds.is_users_class(type(dataset)):  # A wrapper of the user's may have any name for it.
        held += [value for value in attributes.values() if _is_dataset(value)]
    inner = {id(value): value for value in held if value is not None}
    for layer in layers:
        inner.pop(id(layer), None)
    if not inner:
        yield layers
    for value in inner.values():
        yield from _sources(value, layers)


def _is_dataset(value: Any) -> bool:
    return issubclass(type(value), Dataset) or kinds.comes_from(type(value), "datasets.arrow_dataset")


def _transforms(dataset: Any) -> dict[str, Any]:
    attributes = attributes_of(dataset) or {}
    transforms = {}
    for name in _TRANSFORMS:
        value = attributes.get(name)
        if name not in attributes and kinds.is_users_class(type(dataset)):
            value = _class_member(dataset, name)
        if value is not None and not _repeats_transforms(value, attributes):
            transforms[name] = value
    if (formatting := (attributes.get("_format_kwargs") or {}).get("transform")) is not None:
        transforms["set_transform"] = formatting
    return transforms


def _class_member(dataset: Any, name: str) -> Any:
    """A transform in the body of the user's class: a method, or a value that all instances share."""
    member = inspect.getattr_static(type(dataset), name, None)
    if isinstance(member, FunctionType):
        return MethodType(member, dataset) if kinds.is_users_function(member) else None
    if isinstance(member, staticmethod):
        return member.__func__
    return None if hasattr(type(member), "__get__") else member


def _repeats_transforms(value: Any, attributes: dict[str, Any]) -> bool:
    """Whether this is the pair that torchvision makes of `transform` and `target_transform`."""
    if type(value).__name__ != "StandardTransform":
        return False
    return all(attributes.get(name) is held for name, held in vars(value).items())


def _setting(value: Any, unseen: list[str]) -> Digest:
    """Adds what it cannot look into to `unseen`."""
    walk = Walk("the dataset's")
    digest = walk.settle(lambda: walk.digest(value))
    unseen += walk.unseen
    return _with_module_code(digest, walk) if callable(value) else digest
