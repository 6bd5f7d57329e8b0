"""Modules and files that the driver has, and a worker's node may lack.

The driver notes its place, and the sources of the user's modules, in the cluster's store. A worker puts those
sources last on its path, so a node's own copy wins. Files are not sent: a missing one ends the pass.
Nothing here imports torch or Ray Data.
"""

import hashlib
import importlib
import io
import json
import os
import re
import socket
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ray

from ray_torchsource._core.errors import MissingOnNode, causes_of
from ray_torchsource._core.freshness import users_modules
from ray_torchsource._ray.notes import in_worker, note, recall, session_folder, started_by_this_process

_MOST_SOURCE_BYTES = 32 * 2**20
_MOST_PATHS = 8
_ANSWER_SECONDS = 60
_QUOTED_OR_BARE = re.compile(r"'([^']+)'|\"([^\"]+)\"|([^\s'\"]*[^\s'\".,:;)])")
_archive_on_path: str | None = None


class _Driver(NamedTuple):
    node: str
    folder: str  # Its working directory.
    sources: str  # The digest of their archive.


def announce_driver() -> None:
    """Call it before the user's code is sent to workers. A Ray of this process's own shares all its files."""
    if started_by_this_process() or in_worker():
        return
    archive = _zipped(_sources())
    before = _driver()
    driver = _Driver(
        ray.get_runtime_context().get_node_id(), os.getcwd(), hashlib.sha256(archive).hexdigest()
    )
    if before is None or before.sources != driver.sources:
        note(_key("sources"), archive)
    note(_key("place"), json.dumps(driver).encode())


def _key(name: str) -> str:
    return f"driver:{ray.get_runtime_context().get_job_id()}:{name}"


def _driver() -> _Driver | None:
    noted = recall(_key("place"))
    return None if noted is None else _Driver(*json.loads(noted))


def _sources() -> dict[str, Path]:
    """By their paths in an archive: the user's imported modules, and then the rest of their packages."""
    imported = {}
    packages = {}
    for name, file in sorted(users_modules().items()):
        path = Path(file)
        if path.name != "__init__.py":
            imported[name.replace(".", "/") + ".py"] = path
            continue
        imported[name.replace(".", "/") + "/__init__.py"] = path
        if "." not in name:
            packages[name] = path.parent
    for name, folder in packages.items():  # A function may import a module only once it is called.
        for path in sorted(folder.rglob("*.py")):
            imported.setdefault(f"{name}/{path.relative_to(folder).as_posix()}", path)
    return imported


def _zipped(sources: dict[str, Path]) -> bytes:
    """The same bytes for the same sources. Those past the most are left out."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        # Python finds a package without `__init__.py` only by an entry for its folder.
        folders = {f"{parent.as_posix()}/" for name in sources for parent in Path(name).parents[:-1]}
        for folder in sorted(folders):
            archive.writestr(zipfile.ZipInfo(folder), b"")
        for name, path in sources.items():
            if path.is_file() and file.tell() + path.stat().st_size <= _MOST_SOURCE_BYTES:
                archive.writestr(zipfile.ZipInfo(name), path.read_bytes())
    return file.getvalue()


def use_drivers_modules() -> bool:
    """In a worker, makes the driver's modules importable. Says whether it has dropped older ones."""
    global _archive_on_path
    if not in_worker() or (driver := _driver()) is None:
        return False
    if _archive_on_path is not None and Path(_archive_on_path).stem == driver.sources:
        return False
    has_dropped = _archive_on_path is not None and _drop(_archive_on_path)
    _archive_on_path = _stored(recall(_key("sources")) or b"")
    sys.path.append(_archive_on_path)
    importlib.invalidate_caches()
    return has_dropped


def call_with_drivers_modules(function: Callable[..., Any], *arguments: Any) -> Any:
    """For a task whose function may unpickle the user's objects."""
    use_drivers_modules()
    return function(*arguments)


def _stored(archive: bytes) -> str:
    """The archive's path on this node. It lies in Ray's folder for the session, and appears whole."""
    folder = Path(session_folder(), "ray_torchsource")
    folder.mkdir(exist_ok=True)
    path = folder / f"{hashlib.sha256(archive).hexdigest()}.zip"
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(archive)
        os.replace(file.name, path)
    return str(path)


def _drop(archive: str) -> bool:
    """Forgets an archive. If any of its modules has changed, the others may hold values from it."""
    if archive in sys.path:
        sys.path.remove(archive)
    names = [name for name, path in users_modules().items() if path.startswith(archive)]
    for name in names:
        del sys.modules[name]
    return bool(names)


def check_is_not_a_drivers_file(error: BaseException) -> None:
    """In a worker, raises MissingOnNode if the error names a file that the driver has and this node lacks."""
    if not in_worker():
        return
    for cause in causes_of(error):
        if isinstance(cause, MissingOnNode):
            raise cause
    missing = [path for path in _paths_in(error) if not os.path.lexists(path)][:_MOST_PATHS]
    if not missing or (driver := _driver()) is None:
        return
    # By value, so that its worker need not import this package.
    exists = ray.remote(lambda paths: [os.path.exists(path) for path in paths])
    on_the_driver = exists.options(num_cpus=0, label_selector={"ray.io/node-id": driver.node})
    try:
        asked = on_the_driver.remote([os.path.join(driver.folder, path) for path in missing])
        answers = ray.get(asked, timeout=_ANSWER_SECONDS)
    except ray.exceptions.RayError:  # The error itself is then the best that there is to tell.
        return
    for path, is_there in zip(missing, answers, strict=True):
        if is_there:
            raise MissingOnNode(_in_words(path)) from error


def _paths_in(error: BaseException) -> Iterator[str]:
    """Few libraries set `filename`, so the text is searched as well."""
    for cause in causes_of(error):
        if isinstance(cause, OSError) and isinstance(cause.filename, str | os.PathLike):
            yield os.fspath(cause.filename)
        for groups in _QUOTED_OR_BARE.findall(str(cause)):
            word = "".join(groups)
            is_a_path = "/" in word or (isinstance(cause, FileNotFoundError) and "." in word)
            if is_a_path and "://" not in word:
                yield word


def _in_words(path: str) -> str:
    node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
    fix = "Keep the files where every node has them, such as on S3 or a shared disk"
    if not os.path.isabs(path):
        fix = f"Use an absolute path, since the worker's folder is {os.getcwd()!r}. {fix}"
    return (
        f"Only the driver has {path!r}: a worker on the node {node} does not find it. {fix}. To read them on "
        'the driver, pass engine="local" to a job, or local_read=True to from_torch.'
    )
