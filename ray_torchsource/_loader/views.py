"""Standing in for one of the user's objects."""

from collections.abc import Callable, Iterator
from typing import Any


class SamplerView:
    """The user's sampler, but for `set_epoch`, through which the Trainer and most DDP scripts set ours."""

    _sampler: Any

    def __init__(self, sampler: Any, set_epoch: Callable[[int], None]) -> None:
        vars(self).update(_sampler=sampler, set_epoch=set_epoch)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Scripts ask `isinstance(loader.sampler, DistributedSampler)`."""
        return type(self._sampler)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._sampler.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._sampler)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return public(self, "_sampler", name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._sampler, name, value)


def public(owner: object, holder: str, name: str) -> Any:
    """An attribute of the object that `owner` keeps in its attribute `holder`."""
    if name.startswith("_") or not hasattr(inner := vars(owner).get(holder), name):
        raise AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}")
    return getattr(inner, name)
