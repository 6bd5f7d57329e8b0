"""The fields of a Petastorm store, from the pickled schema in its `_common_metadata`.

The pickle is read without importing or calling anything that it names.
"""

import io
import json
import pickle
import pickletools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from pyarrow import fs

from ray_torchsource._datasets.parquet.files import reading
from ray_torchsource._datasets.parquet.footer import open_parquet

_SCHEMA_KEY = b"dataset-toolkit.unischema.v1"
_FILES_KEY = b"dataset-toolkit.num_row_groups_per_file.v1"
_MAX_SCHEMA_BYTES = 4 * 2**20
# Petastorm, and its two former names.
_CODEC_MODULES = (
    "petastorm.codecs",
    "av.ml.dataset_toolkit.codecs",
    "av.experimental.deepdrive.dataset_toolkit.codecs",
)
_NOT_NUMBERS = {
    "decimal.Decimal": "decimal",
    "numpy.bytes_": "bytes",
    "numpy.string_": "bytes",
    "numpy.str_": "str",
    "numpy.unicode_": "str",
}


class Inert:
    """Stands for any class or function, and only records what the pickle does with it.

    A subclass is the global called `name`; an instance is the result of calling it with `args`.
    """

    name: ClassVar[str]
    args: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any = None

    def __new__(cls, *args: Any, **keywords: Any) -> "Inert":
        record = super().__new__(cls)
        record.args, record.items = args, {}
        return record

    def __call__(self, *args: Any) -> "Inert":
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})


def load_inert(data: bytes) -> Any:
    """Returns plain values and containers as they are, and `Inert` in place of everything else."""
    for opcode, argument, _ in pickletools.genops(data):
        # The first finds objects without `find_class`; the second would allocate a table that long.
        if opcode.name.startswith("EXT") or (opcode.name.endswith("PUT") and int(argument or 0) > len(data)):
            raise pickle.UnpicklingError(f"it holds the instruction {opcode.name} {argument}")
    return _Unpickler(io.BytesIO(data), encoding="latin1").load()


@dataclass(frozen=True)
class Field:
    """A `UnischemaField`. `dtype` is "decimal", "bytes", "str", a number's dtype, or None for all others."""

    name: str
    dtype: str | None
    codec: str | None
    source: str

    @property
    def number_type(self) -> pa.DataType | None:
        if self.dtype is None or self.dtype in _NOT_NUMBERS.values():
            return None
        return pa.from_numpy_dtype(np.dtype(self.dtype))

    @property
    def partition_type(self) -> pa.DataType:
        return self.number_type or pa.large_string()


def read_fields(filesystem: fs.FileSystem, root: str, files: Collection[str] | None) -> dict[str, Field]:
    """The fields by name, or none if `root` is not a Petastorm store. `files` is None for a part of it."""
    path = f"{root}/_common_metadata"
    if not (filesystem.get_file_info(path).is_file if files is None else path in files):
        return {}
    with reading(path), filesystem.open_input_file(path) as file:
        metadata = open_parquet(file).metadata.metadata or {}
        listed = json.loads(metadata.get(_FILES_KEY, b"{}"))
    if files is not None and (missing := sorted({f"{root}/{name}" for name in listed} - set(files))):
        raise FileNotFoundError(f"{missing[0]} is missing, though {path} lists it. Copy the store again.")
    if _SCHEMA_KEY not in metadata:
        return {}
    try:
        return parse_schema(metadata[_SCHEMA_KEY], path)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(
            f"The Petastorm schema in {path} could not be read ({type(error).__name__}: {error}). "
            "Write it again with petastorm-generate-metadata.py."
        ) from error


def parse_schema(pickled: bytes, source: str) -> dict[str, Field]:
    if len(pickled) > _MAX_SCHEMA_BYTES:
        raise ValueError(f"it has {len(pickled):,} bytes, and the limit is {_MAX_SCHEMA_BYTES:,}")
    schema = load_inert(pickled)
    if not _class_of(schema).endswith(".Unischema"):
        raise ValueError(f"it holds {_class_of(schema)}, not a Unischema")
    ordered = schema.state["_fields"]
    # Python 2 gave an OrderedDict its items as an argument.
    pairs = ordered.args[0] if ordered.args else ordered.items.items()
    fields = (_tuple_of(field) for _, field in pairs)
    return {name: Field(name, _dtype(dtype), _codec(codec), source) for name, dtype, _, codec, *_ in fields}


def _is_rebuilt(record: Inert) -> bool:
    """Protocols 0 and 1 make an object by `copyreg._reconstructor(class, base, value)`."""
    return record.name.endswith("._reconstructor")


def _class_of(value: Any) -> str:
    if not isinstance(value, Inert):
        return type(value).__name__
    return value.args[0].name if _is_rebuilt(value) else value.name


def _tuple_of(field: Inert) -> tuple[Any, ...]:
    # PySpark once made every named tuple pickle as `_restore(name, fields, values)`.
    return field.args[2] if _is_rebuilt(field) or field.name.endswith("._restore") else field.args


def _codec(codec: Any) -> str | None:
    if codec is None:
        return None
    module, _, name = _class_of(codec).rpartition(".")
    return name if module in _CODEC_MODULES else _class_of(codec)


def _dtype(value: Any) -> str | None:
    name = getattr(value, "name", "")
    if name in _NOT_NUMBERS:
        return _NOT_NUMBERS[name]
    if name == "numpy.dtype":
        dtype = np.dtype(str(value.args[0]))
    elif name.startswith("numpy.") and (short := name.removeprefix("numpy.")) in np.sctypeDict:
        dtype = np.dtype(short)
    else:
        return None
    return dtype.name if dtype.kind in "biuf" else {"S": "bytes", "U": "str"}.get(dtype.kind)
