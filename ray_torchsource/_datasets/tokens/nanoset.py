"""The dataset: sources of token windows, in a blended order."""

import logging
import operator
import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from ray_torchsource._core.checks import one_of, whole_number
from ray_torchsource._core.fingerprint import checksum
from ray_torchsource._core.storage import StrPath
from ray_torchsource._datasets.blend import (
    MAX_DRAWS,
    Cursor,
    LazyBlend,
    NanotronBlend,
    Span,
    new_cursor,
    shares,
)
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
        if self._size > MAX_DRAWS:
            raise ValueError(f"num_samples must be at most 2**62, but got {num_samples}.")
        self._weights = weights and [weight / sum(weights) for weight in weights]
        self._seed, self._order = seed, order
        self._cursors: list[Cursor] | None = None
        # A later stage's blend differs from the one that begins each source anew.
        self._blend = self._anew = self._staged = (
            NanotronBlend(lengths, weights, seed) if as_nanotron else LazyBlend(lengths, weights, seed)
        )
        self._span = Span(0, self._size)
        # An epoch and its span, from which the later ones follow.
        self._anchor = 0, self._span

    @classmethod
    def from_config(cls, path: StrPath, *, stage: str | int | None = None, **overrides: Any) -> Self:
        """Builds one data stage of a nanotron YAML file. It goes on where earlier stages left each source.

        Args:
            path: The config.
            stage: A stage's name, or its number from 0. It is needed if there are several.
            **overrides: The constructor's arguments, which win over the file.
        """
        try:
            *earlier, arguments = read_config(path, stage, overrides)
            self = cls(**arguments)
            if earlier:
                self._cursors = _cursors_after(earlier, arguments)
                self._staged = LazyBlend(self._windows.lengths, self._weights, self._seed, self._cursors)
                self.set_epoch(0)
            return self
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

    def set_epoch(self, epoch: int) -> None:
        """Makes the positions stand for the samples that come after those of epoch `epoch - 1`.

        Args:
            epoch: A whole number, from 0. `setup_dataloader` needs no call.
        """
        self._show(self._staged, self._span_of(whole_number("epoch", epoch, minimum=0)))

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
            sources[start:stop], samples[start:stop] = self._blend.locate(np.arange(start, stop), self._span)
        sources.flags.writeable = samples.flags.writeable = False
        return sources, samples

    def _locate(self, indices: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        size, positions = self._size, list(map(operator.index, indices))
        for position in positions:
            if not -size <= position < size:
                raise IndexError(f"Index {position} is out of range for a Nanoset of {size} samples.")
        wrapped = np.array([position % size for position in positions], dtype=np.int64)
        return self._blend.locate(wrapped, self._span)

    def _span_of(self, epoch: int) -> Span:
        anchored, span = self._anchor
        if epoch != anchored:
            start = span.start + (epoch - anchored) * self._size if epoch > anchored else epoch * self._size
            span = Span(start, self._size)
        if span.start + span.size > MAX_DRAWS:
            raise ValueError(f"Epoch {epoch} would end after 2**62 samples. Lower num_samples.")
        return span

    def _show(self, blend: LazyBlend | NanotronBlend, span: Span) -> None:
        self._blend, self._span = blend, span
        vars(self).pop("_indices", None)

    # The next three serve the loader's state.

    def _rewind(self) -> None:
        """Shows the order that every epoch and stage has under a state of version 1."""
        self._show(self._anew, Span(0, self._size))

    def _bookmark(self, epoch: int) -> dict[str, int]:
        """What `_reopen` needs. "blend" stands for all that decides the samples, but for their number."""
        lengths = np.array(self._windows.lengths)
        sources = np.arange(len(lengths))
        tokens = [
            self._windows.read(sources, samples) for samples in (0 * lengths, lengths // 2, lengths - 1)
        ]
        recipe = repr((self._order, self._seed, self._weights, self._cursors))
        start, _, (low, high) = self._span_of(epoch)
        return {"blend": checksum([recipe, lengths, tokens]), "drawn": start, "low": low, "high": high}

    def _reopen(self, bookmark: Mapping[str, int], epoch: int, position: int, size: int) -> None:
        """Goes on from `position` in an epoch that had `size` samples, and may have more now."""
        span = Span(bookmark["drawn"], size, (bookmark["low"], bookmark["high"]))
        if size != self._size:
            # The window in use must stay as it was, or its samples would be shuffled in again.
            span = Span(span.start, self._size, self._staged.window(max(position - 1, 0), span))
        self._anchor = epoch, span

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_indices"}


def _cursors_after(earlier: list[dict[str, Any]], stage: dict[str, Any]) -> list[Cursor]:
    """Where the `earlier` stages leave each source of `stage`. All are given by their arguments."""

    def names(arguments: dict[str, Any]) -> list[tuple[Any, ...]]:
        paths, _ = _paths_and_weights(arguments["dataset_paths"], None)
        # At another sequence length, a source has other samples.
        return [(_real_files(path), arguments["sequence_length"]) for path in paths]

    wanted, cursors = names(stage), dict[tuple[Any, ...], Cursor]()
    for arguments in earlier:
        if not set(wanted) & set(sources := names(arguments)):
            continue
        paths, given = _paths_and_weights(arguments["dataset_paths"], arguments.get("dataset_weights"))
        if given is None:
            weights = list(map(Fraction, Nanoset(**arguments)._windows.lengths))
        else:
            weights = exact_weights(given, paths, allow_zero=True)
        for number, turns in enumerate(shares(weights, arguments["num_samples"])):
            key, before = cursors.get(sources[number], new_cursor(arguments["seed"], number))
            cursors[sources[number]] = Cursor(key, before + turns)
    return [cursors.get(name, new_cursor(stage["seed"], number)) for number, name in enumerate(wanted)]


def _real_files(path: str) -> tuple[str, ...]:
    try:
        return tuple(map(os.path.realpath, find_files(path)))
    except FileNotFoundError:  # An earlier stage's files may be gone by now.
        return (path,)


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
