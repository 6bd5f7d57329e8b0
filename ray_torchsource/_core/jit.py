"""Compiling small loops with numba. Import it only where they are needed, since numba loads slowly."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(signature: str | None = None, **options: Any) -> Callable[[Any], Any]:
    """Compiles a function. One with a signature loads on import, so forked workers inherit it."""

    def compile_it(function: Any) -> Any:
        try:
            return numba.njit(signature, cache=True, nogil=True, **options)(function)
        except RuntimeError:  # A read-only container has no folder for numba's cache.
            return numba.njit(signature, nogil=True, **options)(function)

    return compile_it


def is_turned_off() -> bool:
    """Under NUMBA_DISABLE_JIT, the loops run as plain Python."""
    return bool(numba.config.DISABLE_JIT)  # type: ignore[attr-defined]
