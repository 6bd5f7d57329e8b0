"""Whether what a long-lived worker holds is out of date: a build's files, or the user's modules."""

import functools
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from ray_torchsource._core.held import is_users_file

_PATH_EVENTS = {"open", "os.listdir", "os.scandir"}
_UNTRACEABLE_EVENTS = {"socket.connect", "sqlite3.connect", "subprocess.Popen", "os.system", "os.fork"}
_MOST_PATHS = 20_000
_tracing: list["Sources"] = []
_module_versions: dict[str, object] = {}


def _version(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ctime_ns, status.st_size


@dataclass(eq=False)
class Sources:
    """The files and folders that some code read. It is not `traced` if it also read what we cannot watch."""

    versions: dict[str, tuple[int, int] | None] = field(default_factory=dict)
    traced: bool = True
    opened_bytes: int = 0

    def changed(self) -> bool:
        return any(_version(path) != version for path, version in self.versions.items())

    def are_current(self) -> bool:
        return self.traced and not self.changed()


@contextmanager
def traced_sources() -> Iterator[Sources]:
    _add_hook()
    sources, modules, before = Sources(), len(sys.modules), _bytes_read()
    _tracing.append(sources)
    try:
        yield sources
    finally:
        _tracing.remove(sources)
    # A library in C opens its files unseen, but the system counts what it reads. So it does for the headers
    # of the shared libraries that an import loads.
    allowed = sources.opened_bytes + (2**16 if len(sys.modules) > modules else 0)
    after = _bytes_read()
    sources.traced &= before is not None and after is not None and after[0] - sum(before) <= allowed


def _bytes_read() -> tuple[int, int] | None:
    """What this thread had read before this call, and what the call itself read. Only Linux tells."""
    with suppress(OSError), open("/proc/thread-self/io", "rb", buffering=0) as file:
        text = file.read(512)
        return int(text.split()[1]), len(text)
    return None


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _tracing:
        return
    if event in _PATH_EVENTS and isinstance(arguments[0], str | bytes | os.PathLike):
        if event == "open" and arguments[2] & os.O_WRONLY:
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        version = _version(path)
        # Code is `forget_edited_modules`' business, and an import lists every folder on the path.
        is_import = sys._getframe(1).f_code.co_filename.startswith("<frozen imp")
        is_code = is_import or path.endswith((".py", ".pyc"))
        is_system = path.startswith(("/proc/", "/sys/", "/dev/"))
        is_data = is_users_file(f"{path}/") and not (is_code or is_system)
        for sources in _tracing:
            sources.opened_bytes += version[1] if version and event == "open" else 0
            if is_data:
                sources.versions.setdefault(path, version)
            sources.traced &= len(sources.versions) < _MOST_PATHS
    elif event in _UNTRACEABLE_EVENTS:
        for sources in _tracing:
            sources.traced = False


def forget_edited_modules(process_started: float) -> bool:
    """Drops the user's modules if one was edited since this process imported it, and says whether it did.

    All of them go, since any may hold a value that it took from the edited one.
    """
    edited = False
    for path in (modules := _users_modules()).values():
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
    for path in _users_modules().values():
        _module_versions.setdefault(path, _version(path))


def _users_modules() -> dict[str, str]:
    found = {}
    for name, module in list(sys.modules.items()):
        # Not getattr, which would make a lazy module load.
        is_module = issubclass(type(module), ModuleType)
        path = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
        if isinstance(path, str) and _is_users_source(path):
            found[name] = path
    found.pop("__main__", None)
    return found


@functools.cache  # Each task asks twice about thousands.
def _is_users_source(path: str) -> bool:
    return os.path.isabs(path) and path.endswith(".py") and is_users_file(path)
