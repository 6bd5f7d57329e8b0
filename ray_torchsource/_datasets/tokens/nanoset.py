"""The dataset: sources of token windows, in a blended order."""

import logging
import operator
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from ray_torchsource._core.checks import one_of, whole_number
from ray_torchsource._core.storage import StrPath
from ray_torchsource._datasets.blend import LazyBlend, NanotronBlend
from ray_torchsource._datasets.tokens.config import read_config
from ray_torchsource._datasets.tokens.files import TokenFile, read_header
from ray_torchsource._datasets.tokens.sources import exact_weights, find_files, is_datatrove_folder
from ray_torchsource._datasets.tokens.windows import Windows

logger = logging.getLogger(__name__)

_INDEX_CHUNK = 2**16
_NANOTRON_FILE_SEED = 42


class Nanoset(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Windows of `sequence_length + 1` tokens from memory-mapped files, blended by weight and shuffled.

    Args:
        dataset_paths: One source, a list of them, or a mapping from source to weight. A source is a file,
            a folder, a glob pattern, or a prefix that `ray-torchsource tokenize` wrote.
        sequence_length: A sample holds one token more, so that it gives both inputs and labels.
        dataset_weights: Each source's share of the samples. Without them, an epoch reads each sample once.
        num_samples: The dataset's length; by default the sum of the sources' samples.
        seed: Picks the order.
        order: "lazy" needs no index. "nanotron" builds one, and gives nanotron's order exactly.
        stride: Tokens from one window's start to the next; by default `sequence_length`.
        dtype: The tokens' type, for files that do not record theirs.
    """

    def __init__(
        self,
        dataset_paths: StrPath | Sequence[StrPath] | Mapping[Any, float],
        *,
        sequence_length: int,
        dataset_weights: Sequence[float] | None = None,
        num_samples: int | None = None,
        seed: int = 1234,
        order: str = "lazy",
        stride: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        as_nanotron = one_of("order", order, ("lazy", "nanotron")) == "nanotron"
        seed = whole_number("seed", seed, minimum=0)
        paths, given = _paths_and_weights(dataset_paths, dataset_weights)
        weights = None if given is None else exact_weights(given, paths, allow_zero=not as_nanotron)
        self._windows = _open_sources(
            paths,
            whole_number("sequence_length", sequence_length),
            None if stride is None else whole_number("stride", stride),
            None if dtype is None else _token_dtype(dtype),
            as_nanotron,
        )
        lengths = self._windows.lengths
        self._size = sum(lengths) if num_samples is None else whole_number("num_samples", num_samples)
        if self._size > 2**62:
            raise ValueError(f"num_samples must be at most 2**62, but got {num_samples}.")
        self._blend = (
            NanotronBlend(lengths, weights, seed)
            if as_nanotron
            else LazyBlend(lengths, weights, self._size, seed)
        )

    @classmethod
    def from_config(cls, path: StrPath, *, stage: str | int | None = None, **overrides: Any) -> Self:
        """Builds one data stage of a nanotron YAML file.

        Args:
            path: The config.
            stage: A stage's name, or its number from 0. It is needed if there are several.
            **overrides: The constructor's arguments, which win over the file.
        """
        try:
            return cls(**read_config(path, stage, overrides))
        except (ValueError, TypeError, FileNotFoundError) as error:
            kind = next(k for k in (ValueError, TypeError, FileNotFoundError) if isinstance(error, k))
            raise kind(f"{os.fspath(path)}: {error}") from error

    def __repr__(self) -> str:
        return f"Nanoset({self._size:,} samples from {len(self._windows.lengths)} source(s))"

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"input_ids": torch.from_numpy(self._windows.read(*self._locate([index]))[0])}

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        rows = self._windows.read(*self._locate(indices))
        return [{"input_ids": row} for row in torch.from_numpy(rows).unbind()]

    def source_of(self, index: int) -> tuple[int, int]:
        """Returns the number of the source that `self[index]` comes from, and of its sample there.

        Args:
            index: A position in this dataset.
        """
        sources, samples = self._locate([index])
        return int(sources[0]), int(samples[0])

    @property
    def dataset_index(self) -> NDArray[np.signedinteger]:
        """Every position's source. It is built on first use, and takes memory in proportion to the length."""
        return self._indices[0]

    @property
    def dataset_sample_index(self) -> NDArray[np.signedinteger]:
        """Every position's sample within its source. It is built together with `dataset_index`."""
        return self._indices[1]

    @cached_property
    def _indices(self) -> tuple[np.ndarray, np.ndarray]:
        lengths = self._windows.lengths
        sources = np.empty(self._size, dtype=np.int16 if len(lengths) < 2**15 else np.int32)
        samples = np.empty(self._size, dtype=np.int32 if max(lengths) < 2**31 else np.int64)
        for start in range(0, self._size, _INDEX_CHUNK):
            stop = min(start + _INDEX_CHUNK, self._size)
            sources[start:stop], samples[start:stop] = self._blend.locate(np.arange(start, stop))
        sources.flags.writeable = samples.flags.writeable = False
        return sources, samples

    def _locate(self, indices: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        size, positions = self._size, list(map(operator.index, indices))
        for position in positions:
            if not -size <= position < size:
                raise IndexError(f"Index {position} is out of range for a Nanoset of {size} samples.")
        return self._blend.locate(np.array([position % size for position in positions], dtype=np.int64))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_indices"}


def _paths_and_weights(paths: Any, weights: Any) -> tuple[list[str], Any]:
    if isinstance(paths, Mapping):
        if weights is not None:
            raise ValueError("dataset_paths maps sources to weights already, so leave dataset_weights out.")
        weights = list(paths.values())
    elif isinstance(paths, set | frozenset):
        raise TypeError("dataset_paths is a set, whose order differs between processes. Pass a list.")
    names = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not names or not all(names):
        raise ValueError(f"dataset_paths must name at least one source, and none empty, but got {paths!r}.")
    return names, weights


def _token_dtype(dtype: DTypeLike) -> np.dtype:
    try:
        resolved = np.dtype(str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype)
        if resolved.kind in "iu":
            return resolved
    except TypeError:
        pass
    raise ValueError(f'dtype must be an integer type, such as "uint16" or "uint32", but got {dtype!r}.')


def _open_sources(
    paths: list[str], sequence_length: int, stride: int | None, dtype: np.dtype | None, as_nanotron: bool
) -> Windows:
    sources, strides = [], []
    for path in paths:
        files, usual_stride = find_files(path), sequence_length
        if as_nanotron and is_datatrove_folder(path, files):
            files = [files[i] for i in np.random.default_rng(_NANOTRON_FILE_SEED).permutation(len(files))]
            usual_stride += 1
        sources.append([read_header(file, dtype) for file in files])
        strides.append(stride or usual_stride)
    _warn_of_mixed_tokenizers([file for files in sources for file in files])
    return Windows(sources, strides, sequence_length + 1)


def _warn_of_mixed_tokenizers(files: list[TokenFile]) -> None:
    examples = {file.tokenizer: file.path for file in files if file.tokenizer}
    if len(examples) > 1:
        listed = ", ".join(f"{name} ({path})" for name, path in examples.items())
        logger.warning("These files name different tokenizers, so their ids may not agree: %s.", listed)
