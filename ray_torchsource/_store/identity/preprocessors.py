"""What counts in a preprocessor, ours or Ray's. Ray is not imported, so they are known by name.

A `BatchMapper` keeps its function and its format in attributes, a `Chain` its members, and Ray's own
preprocessors their settings and fitted `stats_`. So each counts by its attributes, and by the user's code.
"""

import functools
from typing import Any

from ray_torchsource._core.held import attributes_of
from ray_torchsource._store.identity.kinds import comes_from, is_users_class
from ray_torchsource._store.identity.libraries import without_bookkeeping

_TRANSFORMING_METHODS = frozenset(
    [
        *("_transform_numpy", "_transform_pandas", "_transform_arrow", "preferred_batch_format"),
        *("transform_batch", "_transform_batch", "_transform"),
    ]
)
# What these leave behind counts, and so their code need not.
_PREPARING_METHODS = frozenset(["__init__", "__new__", "fit", "_fit", "fit_transform"])
_RAYS_BOOKKEEPING = frozenset(
    [
        *("_stat_computation_plan", "stat_computation_plan", "_fitted", "_is_fittable", "_fit_ds"),
        *("_defer_fit_execute", "_deferred_fit", "_stats_materialized"),
    ]
)
_OUR_RESOURCES = frozenset(["transform_batch_size", "num_cpus", "num_gpus", "concurrency"])


def users_methods(cls: type, named: set[str]) -> tuple[str, ...]:
    """The user's methods that transform a batch, or that are among those `named` by other code."""
    defined = {name for base in cls.__mro__ if is_users_class(base) for name in vars(base)}
    return tuple(sorted(defined & (_TRANSFORMING_METHODS | named) - _PREPARING_METHODS))


def settings_of(preprocessor: Any) -> dict[str, Any]:
    """A preprocessor's attributes, without those that say how it runs or how far fitting has come."""
    if vars(preprocessor).get("_fit_ds") is not None:
        # Ray's Chain may put off fitting its members until it is first used or pickled.
        preprocessor.__getstate__()
    dropped = _RAYS_BOOKKEEPING
    if comes_from(type(preprocessor), "ray_torchsource"):
        dropped |= _OUR_RESOURCES
    if _is_batch_mapper(preprocessor):
        dropped |= {"_instance"}
    attributes = without_bookkeeping(preprocessor, attributes_of(preprocessor) or {})
    return {name: value for name, value in attributes.items() if name not in dropped}


def class_built_by(preprocessor: Any) -> type | None:
    """The class that a `BatchMapper` builds and calls, if it was given one."""
    if not _is_batch_mapper(preprocessor):
        return None
    target = vars(preprocessor).get("fn")
    while isinstance(target, functools.partial):
        target = target.func
    return target if isinstance(target, type) else None


def column_values(value: Any) -> list[Any] | None:
    """The content of an Arrow or pandas column or type, as fitted statistics hold. None for all else."""
    cls = type(value)
    names = {base.__name__ for base in cls.__mro__}
    if comes_from(cls, "pyarrow"):
        if names & {"Array", "ChunkedArray"}:
            return [str(value.type), value.to_pylist()]
        if "DataType" in names:
            return [str(value)]
    if comes_from(cls, "pandas"):
        if "Series" in names:
            return [value.index.tolist(), value.tolist()]
        if "Index" in names:
            return [value.tolist()]
        if "CategoricalDtype" in names:
            return [value.categories, value.ordered]
        if "ExtensionDtype" in names:
            return [str(value)]
    return None


def _is_batch_mapper(preprocessor: Any) -> bool:
    bases = type(preprocessor).__mro__
    return any(base.__name__ == "BatchMapper" and not is_users_class(base) for base in bases)
