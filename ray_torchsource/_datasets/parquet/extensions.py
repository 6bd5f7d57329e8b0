"""The extension types that we know, rebuilt from their hidden names. Any other is read as its storage."""

import json

import pyarrow as pa

from ray_torchsource._columns.decode import LISTS
from ray_torchsource._columns.file_tensors import Tensors
from ray_torchsource._columns.types import NESTED_VERSION
from ray_torchsource._datasets.parquet.footer import extension_of
from ray_torchsource._datasets.parquet.petastorm import load_inert

_RAY_FIXED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAY_RAGGED = "ray.data.arrow_variable_shaped_tensor"
_ARROW_TENSORS = ("arrow.fixed_shape_tensor", "arrow.variable_shape_tensor")
_LIST_MAKERS = {
    pa.ListType: pa.list_,
    pa.LargeListType: pa.large_list,
    pa.ListViewType: pa.list_view,
    pa.LargeListViewType: pa.large_list_view,
}


def type_of(field: pa.Field) -> pa.DataType:
    """The type that a field stands for. A ValueError says what the field holds that cannot be read."""
    name, metadata = extension_of(field)
    kind = field.type
    stored = [kind.field(number) for number in range(kind.num_fields)]
    if (children := [child.with_type(type_of(child)) for child in stored]) != stored:
        kind = _around(kind, children)
    try:
        if name == "ray_torchsource.nested" and (version := json.loads(metadata)["version"]) > NESTED_VERSION:
            raise ValueError(f"version {version} needs a newer ray-torchsource")
        return _known(name, kind, metadata)
    except Exception as error:  # Damaged metadata can raise nearly anything.
        raise ValueError(f"has a type, {name}, that cannot be read ({error})") from error


def _around(kind: pa.DataType, children: list[pa.Field]) -> pa.DataType:
    if pa.types.is_map(kind):
        return pa.map_(*children[0].type)
    if not isinstance(kind, LISTS):
        return pa.struct(children)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(children[0], kind.list_size)
    return _LIST_MAKERS[type(kind)](children[0])


def _known(name: str, storage: pa.DataType, metadata: bytes) -> pa.DataType:
    if isinstance(storage, pa.BaseExtensionType):  # Parquet has its own UUID and JSON.
        return storage
    if name in _ARROW_TENSORS:
        said = json.loads(metadata or b"{}")
        return Tensors(storage, said.get("shape"), said.get("permutation"))
    if name in (*_RAY_FIXED, _RAY_RAGGED):
        # Ray 2.49 to 2.54 pickled the shape or the rank.
        shape = load_inert(metadata) if metadata.startswith(b"\x80") else json.loads(metadata)
        if not all(type(n) is int for n in (shape if isinstance(shape, list | tuple) else [shape])):
            raise ValueError("its metadata is no shape; if it is a pickle, loading it could run code")
        return Tensors(storage, None if name == _RAY_RAGGED else list(shape))
    if name == "arrow.json":
        return pa.json_(storage)
    return pa.uuid() if name == "arrow.uuid" else pa.bool8() if name == "arrow.bool8" else storage


def as_type(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """A stored array in the type that `type_of` gave. Unlike a cast or a view, it keeps every buffer."""
    if array.type == kind:
        return array
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(as_type(array, kind.storage_type))
    if pa.types.is_struct(kind):
        children = [as_type(array.field(number), field.type) for number, field in enumerate(kind)]
        return pa.StructArray.from_arrays(
            children, fields=list(kind), mask=array.is_null() if array.buffers()[0] else None
        )
    own, items = array.buffers()[: kind.num_buffers], as_type(array.values, kind.field(0).type)
    return pa.Array.from_buffers(kind, len(array), own, offset=array.offset, children=[items])
