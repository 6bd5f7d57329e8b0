"""Token files, blended by weight into one map-style dataset."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray_torchsource.tokens.nanoset import Nanoset

__all__ = ["Nanoset"]


def __getattr__(name: str) -> Any:
    # The tokenize command needs `manifest` alone, and should not wait for torch and numba.
    if name == "Nanoset":
        from ray_torchsource.tokens.nanoset import Nanoset

        return Nanoset
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
