"""Workers that are spawned, and get the user's code and data as a forked one would.

Python's own spawned process runs the script again, to find its functions. So the script needs a `__main__`
guard, and lambdas and local classes cannot be sent at all. Ours runs no script. It gets the functions and
classes of the script, and of the modules beside it, by value: with their globals, as they are at that moment.
"""

import contextlib
import io
import os
import pickle
import sys
import threading
from collections import ChainMap
from collections.abc import Iterator
from importlib import import_module
from multiprocessing import spawn
from multiprocessing.context import SpawnContext, SpawnProcess
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

from ray_torchsource._core.held import is_users_file
from ray_torchsource._core.torch_compat.workers import Replaced

_MOST_BYTES = 2**29  # Each worker gets a copy of its own.
# What scripts set in a library, and what changes a sample or its errors.
_SETTINGS = (("PIL.Image", "MAX_IMAGE_PIXELS"), ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"))
_starting = threading.Lock()


class CannotBeSent(Exception):
    """What a worker needs cannot be pickled, or is too large to copy."""


class _Process(SpawnProcess):
    def start(self) -> None:
        prepare = spawn.get_preparation_data

        def without_the_script(name: str) -> dict[str, Any]:
            data = prepare(name)
            if name == self.name:  # Another thread may be starting a process of the user's.
                data.pop("init_main_from_name", None)
                data.pop("init_main_from_path", None)
            return data

        with _starting, _with_one_hash_seed(), Replaced((spawn, "get_preparation_data", without_the_script)):
            super().start()

    def __reduce__(self) -> tuple[Any, ...]:
        # Nothing is imported before all these bytes are read, so the next worker can be started at once.
        return pickle.loads, (_pickled(self),)


class Context(SpawnContext):
    """For a `DataLoader`'s `multiprocessing_context`. Starting a process may raise `CannotBeSent`."""

    Process = _Process


@contextlib.contextmanager
def _with_one_hash_seed() -> Iterator[None]:
    """Forked workers agree on the order of a set of texts, by which a stream may be cut into shards."""
    if "PYTHONHASHSEED" in os.environ:
        yield
        return
    os.environ["PYTHONHASHSEED"] = "0"
    try:
        yield
    finally:
        del os.environ["PYTHONHASHSEED"]


def _pickled(process: _Process) -> bytes:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in _modules_beside_the_script() if module.__name__ not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    file = _BoundedFile()
    try:
        _Pickler(file, process).dump(process)
    except CannotBeSent:
        raise
    except Exception as error:
        raise CannotBeSent(f"{type(error).__name__}: {error}") from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def _modules_beside_the_script() -> list[ModuleType]:
    """The user's own, whose globals and classes the script may have changed since it imported them."""
    folder = Path(sys.path[0]).absolute()
    found = []
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if file and file.endswith(".py") and module.__name__ == name and is_users_file(file):
            home = folder.joinpath(*name.split("."))
            if Path(file) in (home.with_suffix(".py"), home / "__init__.py"):
                found.append(module)
    return found


def _check_size(nbytes: int) -> None:
    if nbytes > _MOST_BYTES:
        raise CannotBeSent(f"it holds over {_MOST_BYTES >> 20} MiB, which each worker would copy")


class _BoundedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        _check_size(self.tell() + memoryview(data).nbytes)
        return super().write(data)


class _Pickler(cloudpickle.Pickler):
    """Pickles a process that is being started, with its queues and its shared memory."""

    def __init__(self, file: io.BytesIO, process: _Process) -> None:
        # Torch's reducers would move the user's tensors to shared memory, where all workers write to one.
        reducers = ForkingPickler._extra_reducers.items()  # type: ignore[attr-defined]
        own = {kind: reduce for kind, reduce in reducers if not reduce.__module__.startswith("torch.")}
        self.dispatch_table = ChainMap(cloudpickle.Pickler.dispatch_table, own)
        super().__init__(file, protocol=5)
        self._process = process
        self._definitions: list[Any] = []
        self._storages: dict[tuple[int, torch.dtype], torch.TypedStorage] = {}

    def reducer_override(self, value: Any) -> Any:
        if value is self._process:
            # The definitions are pickled last, when that list is complete.
            return _rebuilt, (vars(value), _settings(), torch.get_default_dtype(), self._definitions)
        if isinstance(value, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            # cloudpickle would read it all, into an object whose offsets count other units.
            raise CannotBeSent(f"it holds the open file {value.name!r}")
        if isinstance(value, np.ndarray):  # A mapped file would be read whole before any of it is written.
            _check_size(value.nbytes)
        if isinstance(value, torch.TypedStorage):  # Each view of one tensor would bring its own copy.
            first = self._storages.setdefault((value._cdata, value.dtype), value)
            if first is not value:
                return _same, (first,)
            _check_size(value._untyped_storage.nbytes())
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and _has_its_name(value):
            self._definitions.append(value)
        return reduced


def _has_its_name(value: Any) -> bool:
    """Whether this is a class or a function that its module holds under its own name."""
    if not isinstance(value, type | FunctionType):
        return False
    return getattr(sys.modules.get(value.__module__), value.__name__, None) is value


def _settings() -> dict[tuple[str, str], Any]:
    return {
        (module, name): getattr(sys.modules[module], name)
        for module, name in _SETTINGS
        if module in sys.modules
    }


def _same(value: Any) -> Any:
    return value


def _rebuilt(
    state: dict[str, Any], settings: dict[tuple[str, str], Any], dtype: torch.dtype, definitions: list[Any]
) -> SpawnProcess:
    """In the worker. With the definitions under their names, their instances can be sent back."""
    for (module, name), value in settings.items():
        setattr(import_module(module), name, value)
    torch.set_default_dtype(dtype)
    for definition in definitions:
        setattr(import_module(definition.__module__), definition.__name__, definition)
    process = SpawnProcess.__new__(SpawnProcess)
    vars(process).update(state)
    return process
