"""Samples to NumPy and plain Arrow, and back."""

from ray_torchsource._columns.builder import BlockBuilder, Columns
from ray_torchsource._columns.column import encode_column
from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.layout import Layout, is_structured
from ray_torchsource._columns.nesting import is_list, map_children, null_mask, offsets_of
from ray_torchsource._columns.tensors import as_array, dense_to_arrow, is_numeric, pack, value_dtype
from ray_torchsource._columns.types import COMPLEX_FIELD, PICKLED, PickledType, TensorType, is_marked
from ray_torchsource._columns.unify import Mismatch, conform, unify

__all__ = [
    "COMPLEX_FIELD",
    "PICKLED",
    "BlockBuilder",
    "Columns",
    "Layout",
    "Mismatch",
    "PickledType",
    "TensorType",
    "as_array",
    "conform",
    "decode",
    "dense_to_arrow",
    "encode_column",
    "is_list",
    "is_marked",
    "is_numeric",
    "is_structured",
    "map_children",
    "null_mask",
    "offsets_of",
    "pack",
    "unify",
    "value_dtype",
]
