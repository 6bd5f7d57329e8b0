"""Digests of one list, array or table, field by field. Entries that cannot be compared give none."""

import os
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.tree import is_dense
from ray_torchsource._reading.sameness.entries.digests import (
    DETAIL,
    Digests,
    Exact,
    Rounded,
    hashed,
    under,
    weights,
)
from ray_torchsource._reading.sameness.entries.mapped import is_large_and_mapped, is_mapped

_MAX_DEPTH = 4
_MAX_FIELDS = 16  # A longer tuple is a sequence, such as tokens, and no record.
_MAX_FOLDERS = 8
_ELEMENTS_AT_ONCE = 2**20
_TOLERANCE = 1e-5  # Other processors round differently.
_TEXT = (str, bytes, os.PathLike)
_NUMBERS = (int, float, np.number, np.bool_)
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def list_length(value: Any) -> int | None:
    """The number of entries in a list, array, column or table. None for anything else."""
    if isinstance(value, torch.Tensor) and not is_dense(value):
        return None
    if isinstance(value, np.ndarray | torch.Tensor):
        return len(value) if value.ndim else None
    if isinstance(value, list | tuple | range | pa.Array | pa.ChunkedArray | pa.Table) or _is_frame(value):
        return len(value)
    return None


def digests_of(values: Any, depth: int = _MAX_DEPTH) -> Digests:
    """The digests of anything that has a `list_length`: one under "", or some for each field of a record."""
    if not depth or not len(values):
        return {}
    try:
        return _by_kind(values, depth)
    except Exception:  # A plain loop reads this dataset, so an odd list must not stop the read.
        return {}


def _by_kind(values: Any, depth: int) -> Digests:
    if isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    if isinstance(values, torch.Tensor):
        return _of_tensor(values, depth)
    if isinstance(values, np.ndarray):
        return _of_array(values, depth)
    if isinstance(values, pa.Table):
        return _of_fields(dict(zip(values.column_names, values.columns, strict=True)), depth)
    if isinstance(values, pa.Array):
        return _of_column(pa.chunked_array([values]), depth)
    if isinstance(values, pa.ChunkedArray):
        return _of_column(values, depth)
    if _is_frame(values):
        return _of_frame(values, depth)
    return _of_objects(values, depth)


def exact_texts(texts: pa.Array) -> Exact:
    """A digest of texts as they are, whatever their layout in memory."""
    texts = texts.cast(pa.large_binary())
    _, offset_buffer, content = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    digest = xxh3_64(np.diff(offsets).tobytes())
    digest.update(memoryview(content or b"")[offsets[0] : offsets[-1]])
    return Exact(digest.intdigest())


def order_of(names: Sequence[Any]) -> Exact:
    """A digest of names that may differ for no reason. It shows only the same names in another order."""
    tails = _without_roots(_as_bytes(names))
    return Exact(exact_texts(tails).order, members=exact_texts(tails.sort()).order)


def _is_frame(value: Any) -> bool:
    kinds = ("pandas", "DataFrame"), ("pandas", "Series"), ("pandas", "Index")
    return any(is_instance(value, *kind) for kind in (*kinds, ("polars", "DataFrame"), ("polars", "Series")))


def _of_frame(frame: Any, depth: int) -> Digests:
    if hasattr(frame, "to_arrow"):
        return digests_of(frame.to_arrow(), depth)
    if frame.ndim == 1:
        return digests_of(frame.to_numpy(), depth)
    return _of_fields(dict(frame.items()), depth)


def _of_fields(fields: dict[Any, Any], depth: int) -> Digests:
    found: Digests = {}
    for name, values in fields.items():
        found |= under(f"[{name!r}]", digests_of(values, depth - 1))
    return found


def _of_objects(values: Sequence[Any], depth: int) -> Digests:
    """Entries of mixed kinds give no digest, since that is how a cache looks while it fills."""
    kinds = set(map(type, values))

    def all_are(*bases: Any) -> bool:
        return all(issubclass(kind, bases) for kind in kinds)

    if all_are(*_TEXT):
        return {"": exact_texts(_without_roots(_as_bytes(values)))}
    if all_are(*_NUMBERS):
        numbers = np.array(values)
        return {"": Exact(hashed(list(values)))} if numbers.dtype.hasobject else _of_array(numbers, depth)
    if all_are(tuple, list):
        return _of_sequences(values, depth)
    if all_are(np.ndarray, torch.Tensor):
        return _of_arrays(values, depth)
    if all_are(dict):
        shared = set(values[0]).intersection(*values)
        names = sorted(name for name in shared if isinstance(name, str))
        return _of_fields({name: list(map(itemgetter(name), values)) for name in names}, depth)
    if len(kinds) == 1 and (names := list(getattr(values[0], "__dataclass_fields__", ()))):
        return _of_fields({name: [getattr(value, name, None) for value in values] for name in names}, depth)
    return {}


def _of_sequences(values: Sequence[Any], depth: int) -> Digests:
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    if lengths.min() == lengths.max() <= _MAX_FIELDS:
        return _of_fields({at: list(map(itemgetter(at), values)) for at in range(lengths[0])}, depth)
    items = [item for value in values for item in value]
    return under("[:]", digests_of(items, depth - 1)) | under(f"{DETAIL}lengths", _of_array(lengths, depth))


def _of_arrays(values: Sequence[Any], depth: int) -> Digests:
    """A list of arrays, of any shapes."""
    arrays = [_as_array(value) if isinstance(value, torch.Tensor) else value for value in values]
    if any(array is None or array.dtype.kind not in "biuf" or is_mapped(array) for array in arrays):
        return {}
    if all(array.dtype.kind != "f" for array in arrays):
        return {"": Exact(hashed([xxh3_64_intdigest(array.tobytes()) for array in arrays]))}
    factors = weights(max(array.size for array in arrays))
    sums, norms = np.empty((2, len(arrays)))
    for at, array in enumerate(arrays):
        flat = _finite(array.reshape(-1))
        sums[at] = flat @ factors[: len(flat)]
        norms[at] = np.sqrt(flat @ flat)
    return {"": Rounded(sums, norms * _tolerance(arrays[0].dtype))}


def _as_array(tensor: torch.Tensor) -> Any:
    """None for a tensor that NumPy cannot view."""
    if not is_dense(tensor) or not tensor.is_cpu:
        return None
    try:
        return tensor.numpy(force=True)
    except TypeError:
        return None


def _of_tensor(tensor: torch.Tensor, depth: int) -> Digests:
    array = _as_array(tensor)
    return {} if array is None else _of_array(array, depth)


def _of_array(array: NDArray[Any], depth: int) -> Digests:
    if is_mapped(array) or not array.size:
        return {}
    array = np.asarray(array)
    if array.dtype.names:
        return _of_fields({name: array[name] for name in array.dtype.names}, depth)
    if array.dtype.kind in "OSUT":
        return _of_objects(array.tolist(), depth)
    rows = max(1, _ELEMENTS_AT_ONCE * len(array) // array.size)
    runs = (array[start : start + rows] for start in range(0, len(array), rows))
    if array.dtype.kind not in "fc":
        digest = xxh3_64()
        for run in runs:
            digest.update(run.tobytes())
        return {f"{DETAIL}{array.dtype}": Exact(digest.intdigest())}
    factors = weights(array.size // len(array))
    sums, norms = [], []
    for run in runs:
        flat = _finite(run.real.reshape(len(run), -1))
        sums.append(np.einsum("ij,j->i", flat, factors))
        norms.append(np.sqrt(np.einsum("ij,ij->i", flat, flat)))
    return {"": Rounded(np.concatenate(sums), np.concatenate(norms) * _tolerance(array.dtype))}


def _finite(values: NDArray[Any]) -> NDArray[np.float64]:
    """A copy with 0 for each NaN and infinity."""
    doubles = values.astype(np.float64)
    doubles[~np.isfinite(values)] = 0
    return doubles


def _tolerance(dtype: np.dtype[Any]) -> float:
    return 4 * float(np.finfo(dtype).eps) if dtype == np.float16 else _TOLERANCE


def _of_column(column: pa.ChunkedArray, depth: int) -> Digests:
    if is_large_and_mapped(column):
        return {}
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        return _of_column(pa.chunked_array([chunk.storage for chunk in column.chunks]), depth)
    if pa.types.is_dictionary(kind):
        return _of_column(column.cast(kind.value_type), depth)
    if pa.types.is_struct(kind):
        return _of_fields(dict(zip(kind.names, column.flatten(), strict=True)), depth)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = under(f"{DETAIL}lengths", digests_of(pc.list_value_length(column), depth))
        return under("[:]", digests_of(pc.list_flatten(column), depth - 1)) | lengths
    if kind in _TEXT_TYPES:
        texts = column.cast(pa.large_binary()).fill_null(b"").combine_chunks()
        return {"": exact_texts(_without_roots(texts))}
    if pa.types.is_primitive(kind) and not pa.types.is_null(kind):
        return _of_array(column.to_numpy(), depth)
    return {}


def _as_bytes(texts: Sequence[Any]) -> pa.Array:
    try:
        return pa.array(texts, pa.large_binary())
    except (pa.ArrowException, UnicodeError):  # Paths, or names that are not UTF-8.
        names = map(os.fspath, texts)
        encoded = [name.encode(errors="surrogatepass") if isinstance(name, str) else name for name in names]
        return pa.array(encoded, pa.large_binary())


def _without_roots(paths: pa.Array) -> pa.Array:
    """The shortest tails that tell the paths apart, since each host may keep the files in its own folder.

    `/mnt/a/cats/1.jpg` and `/mnt/a/dogs/1.jpg` become `cats/1.jpg` and `dogs/1.jpg`.
    """
    first = paths[0].as_py()
    if b"/" not in first or b"\n" in first or b"\0" in first:
        return paths
    if first.startswith((b"http://", b"https://")):  # Each process may have signed them anew.
        unsigned = pc.list_element(pc.split_pattern(paths, "?", max_splits=1), 0)
        if len(unsigned.unique()) == len(paths.unique()):
            paths = unsigned
    distinct = len(paths.unique())
    for names in range(1, _MAX_FOLDERS):
        pieces = pc.split_pattern(paths, "/", max_splits=names, reverse=True)
        tails = pc.binary_join(pc.list_slice(pieces, 1), pa.scalar(b"/", pa.large_binary()))
        tails = pc.if_else(pc.greater(pc.list_value_length(pieces), names), tails, paths)
        if len(tails.unique()) == distinct:
            return tails
    return paths
