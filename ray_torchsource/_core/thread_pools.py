"""The libraries that cannot be used in a fork of a process that has started their threads.

Polars waits there for ever for threads that the fork lacks, and Numba's OpenMP ends the process.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ray_torchsource._core.code import with_inner
from ray_torchsource._core.held import held


def _has_polars_started() -> bool:
    if "polars" not in sys.modules:
        return False
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # That thread has just ended.
            if name.read_bytes().strip() == b"polars-0":
                return True
    return False


def _has_numba_started() -> bool:
    try:
        return sys.modules["numba"].threading_layer() == "omp"
    except (KeyError, ValueError):  # It is not imported, or has run nothing in parallel.
        return False


_HAS_STARTED = {"polars": _has_polars_started, "numba": _has_numba_started}


def pooled_libraries(*roots: object) -> set[str]:
    """Those of these libraries that the objects hold something of, or whose code names them."""
    modules = (module for _, value, _ in held(roots) for module in _modules_of(value))
    return {str(module).partition(".")[0] for module in modules} & set(_HAS_STARTED)


def has_started_threads(library: str) -> bool:
    return _HAS_STARTED[library]()


def _modules_of(value: Any) -> Iterator[object]:
    yield type(value).__module__
    if type(value) is not FunctionType:
        return
    yield value.__module__
    for code in with_inner(value.__code__):
        for name in code.co_names:
            named = value.__globals__.get(name)
            # The name itself is the module's where the function imports that.
            yield named.__name__ if type(named) is ModuleType else name
