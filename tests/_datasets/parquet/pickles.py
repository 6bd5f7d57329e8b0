"""Columns whose pickles, if they were loaded, would make a folder."""

import os
import pickle

import pyarrow as pa


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def claiming(name, storage, metadata=b""):
    """A field as a file describes an extension type, which needs no class in the process that writes it."""
    return pa.field(
        "x", storage, metadata={"ARROW:extension:name": name, "ARROW:extension:metadata": metadata}
    )


def pickled_column(kind, marker):
    """The field `x`, and one value for it."""
    bomb = pickle.dumps(MakesFolder(marker))
    cell = claiming("ray.data.arrow_pickled_object", pa.large_binary())
    ragged = pa.struct({"data": pa.large_list(pa.int64()), "shape": pa.list_(pa.int64())})
    return {
        "cell": (cell, bomb),
        "list": (pa.field("x", pa.list_(pa.struct([cell]))), [{"x": bomb}]),
        "map": (pa.field("x", pa.map_(pa.string(), cell)), [("key", bomb)]),
        "nested": (claiming("ray_torchsource.nested", pa.struct([cell]), b'{"version": 1}'), {"x": bomb}),
        "shape": (claiming("ray.data.arrow_tensor_v2", pa.large_list(pa.int64()), bomb), [1]),
        "rank": (
            claiming("ray.data.arrow_variable_shaped_tensor", ragged, bomb),
            {"data": [1], "shape": [1]},
        ),
        "class": (claiming("arrow.py_extension_type", pa.int64(), bomb), 1),
    }[kind]


KINDS = ["cell", "list", "map", "nested", "shape", "rank", "class"]


def pickled_table(kind, marker):
    field, value = pickled_column(kind, marker)
    return pa.table([["safe"], [value]], pa.schema([pa.field("text", pa.string()), field]))


def let_ray_unpickle(monkeypatch):
    """As RAY_DATA_AUTOLOAD_CLOUDPICKLE_TENSOR_METADATA=1 does."""
    from ray.data._internal.tensor_extensions import arrow

    monkeypatch.setattr(arrow, "_AUTOLOAD_CLOUDPICKLE_TENSOR_METADATA", True)
