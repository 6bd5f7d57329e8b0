"""Making a long-lived worker import the user's modules again, once one of them has been edited."""

import functools
import importlib
import operator
import os
import sys
from types import ModuleType

from ray_torchsource._core.held import is_users_file

_module_versions: dict[str, object] = {}
# `sys.modules` as it was last searched, and what was found. Each task of a read asks several times.
_last_search: tuple[dict[str, ModuleType], dict[str, str]] = {}, {}


def _version(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ctime_ns, status.st_size


def forget_edited_modules(process_started: float) -> bool:
    """Drops the user's modules if one was edited since this process imported it, and says whether it did.

    All of them go, since any may hold a value that it took from the edited one.
    """
    edited = False
    for path in (modules := users_modules()).values():
        if (version := _version(path)) is not None:
            # A module that others imported, unseen by us, is current if it is older than the process.
            unchanged = version[0] / 1e9 < process_started
            edited |= _module_versions.setdefault(path, version if unchanged else None) != version
    if edited:
        for name in modules:
            del sys.modules[name]
        _module_versions.clear()
        importlib.invalidate_caches()
    return edited


def note_modules() -> None:
    """Records the versions of the modules that were imported since `forget_edited_modules`."""
    for path in users_modules().values():
        _module_versions.setdefault(path, _version(path))


def users_modules() -> dict[str, str]:
    """The source file of each module of the user's that this process has imported, but for the script."""
    global _last_search
    modules = sys.modules.copy()
    searched, found = _last_search
    if list(modules) != list(searched) or not all(map(operator.is_, modules.values(), searched.values())):
        found = _users_among(modules)
        _last_search = modules, found
    return dict(found)


def _users_among(modules: dict[str, ModuleType]) -> dict[str, str]:
    found = {}
    for name, module in modules.items():
        # Not getattr, which would make a lazy module load.
        is_module = issubclass(type(module), ModuleType)
        path = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
        if isinstance(path, str) and _is_users_source(path):
            found[name] = path
    found.pop("__main__", None)
    return found


@functools.cache
def _is_users_source(path: str) -> bool:
    return os.path.isabs(path) and path.endswith(".py") and is_users_file(path)
