"""What kind of thing an object is: the user's or a library's, a plain value, or of no account for a row."""

import collections.abc
import enum
import functools
import io
import os
import random
import re
import sys
import weakref
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ray_torchsource._core.held import is_users_file

SCALARS = frozenset([type(None), bool, int, float, complex, str, type(...), range])
CONTAINERS = (list, dict, set, collections.deque, bytearray)
ARRAYS = (torch.Tensor, np.ndarray)

_DEVICE_NAME = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")

# These say where and how a job runs, or hold its progress. They decide no row.
_IRRELEVANT_CLASSES = (
    os.PathLike,
    io.IOBase,
    collections.abc.Iterator,
    weakref.ref,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    torch.Generator,
    torch.device,
    torch.Stream,
    torch.Event,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.utils.hooks.RemovableHandle,
)
_IRRELEVANT_MODULES = (
    *("logging", "loguru", "tqdm", "rich", "wandb", "mlflow", "tensorboardX", "torch.utils.tensorboard"),
    *("threading", "_thread", "queue", "_queue", "multiprocessing", "concurrent", "asyncio", "filelock"),
    *("tempfile", "_csv", "csv", "pyarrow._fs", "fsspec", "torch.distributed", "torch.profiler"),
    *("accelerate", "lightning.pytorch.trainer", "pytorch_lightning.trainer"),
    *("lightning.fabric.fabric", "_pytest"),
)
# These may decide a row, but hold data, or stand for something outside the process.
_CLOSED_MODULES = (
    *("pandas", "polars", "pyarrow", "datasets", "h5py", "lmdb", "sqlite3", "sqlalchemy", "redis", "ray"),
    *("socket", "http", "urllib3", "requests", "httpx", "aiohttp", "boto3", "botocore", "openai", "os"),
)


def is_irrelevant(cls: type) -> bool:
    """Whether instances never decide a row: loggers, locks, files, paths, devices, generators."""
    if issubclass(cls, torch.nn.Module | torch.utils.data.Dataset):
        return False
    if is_users_class(cls) and any("__call__" in vars(base) for base in cls.__mro__):
        return False
    return issubclass(cls, _IRRELEVANT_CLASSES) or comes_from(cls, *_IRRELEVANT_MODULES)


def is_closed(cls: type) -> bool:
    """Whether instances may decide a row, but are not looked into: datasets, tables, connections."""
    if is_preprocessor(cls):
        return False
    loading = torch.utils.data
    return issubclass(cls, loading.Dataset | loading.DataLoader) or comes_from(cls, *_CLOSED_MODULES)


def is_preprocessor(cls: type) -> bool:
    """Whether the class derives from Ray's `Preprocessor`, as ours do."""
    return comes_from(cls, "ray.data.preprocessor")


def is_device_name(value: Any) -> bool:
    return type(value) is str and _DEVICE_NAME.fullmatch(value) is not None


def comes_from(cls: Any, *modules: str) -> bool:
    """Whether the class or a base is defined in one of a library's modules, or below it."""
    return _comes_from(cls, modules)


@functools.lru_cache(maxsize=4096)
def _comes_from(cls: type, modules: tuple[str, ...]) -> bool:
    prefixes = tuple(f"{module}." for module in modules)
    return any(
        f"{base.__module__}.".startswith(prefixes) and not is_users_class(base) for base in cls.__mro__
    )


def is_users_class(cls: type) -> bool:
    return is_users_module(str(cls.__module__))


@functools.lru_cache(maxsize=4096)
def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package in ("__main__", "__mp_main__") or package not in sys.modules:
        return package not in sys.stdlib_module_names and package != "pybind11_builtins"
    attributes = getattr(sys.modules[package], "__dict__", {})
    places = [attributes.get("__file__"), *attributes.get("__path__", ())]
    if not any(places):
        return package not in sys.stdlib_module_names
    return is_users_file(next(filter(None, places)))


def is_users_function(function: FunctionType) -> bool:
    path = function.__code__.co_filename
    if path.startswith("<"):  # No file. cloudpickle erases it, from a library's decorators too.
        return is_users_module(str(function.__globals__.get("__name__")))
    return is_users_file(path)


def class_name(cls: type) -> str:
    # The user's file is `__main__` when it is run, and has another name when it is imported.
    return cls.__name__ if is_users_class(cls) else f"{cls.__module__}.{cls.__qualname__}"


def plain_text(value: Any) -> str | None:
    """A text that says all of an immutable value, or None for any other object."""
    cls = type(value)
    if cls in SCALARS:
        return ascii(value)
    if issubclass(cls, enum.Enum):
        return f"{cls.__name__}.{value._name_}={plain_text(value._value_)}"
    if issubclass(cls, np.number | np.bool_ | np.str_):
        return ascii(value.item())
    if issubclass(cls, torch.dtype | torch.layout | torch.memory_format | torch.qscheme | np.dtype):
        return str(value)
    if issubclass(cls, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return f"torch.ops.{value}"
    if cls is re.Pattern:
        return ascii((value.pattern, value.flags))
    if issubclass(cls, ModuleType):
        name = vars(value).get("__name__", "")
        return "a module" if is_users_module(name) else f"module {name}"
    for base in (str, int, float):
        if issubclass(cls, base):
            return base.__repr__(value)
    return None
