"""The dataset: sources of token windows, in a blended order."""

import copy
import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property, partial
from itertools import accumulate, islice, pairwise
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from ray_torchsource._core.checks import one_of, whole_number
from ray_torchsource._core.fingerprint import checksum
from ray_torchsource._core.storage import StrPath, is_uri, redact
from ray_torchsource._datasets.ahead import Guesser
from ray_torchsource._datasets.blend.dataset import Blend, Order
from ray_torchsource._datasets.blend.orders import Cursor, Span, new_cursor, shares
from ray_torchsource._datasets.blend.weights import exact_weights
from ray_torchsource._datasets.files.file import fetch_all
from ray_torchsource._datasets.remote.cache import DiskCache, cache_from
from ray_torchsource._datasets.remote.folders import Folders
from ray_torchsource._datasets.tokens.config import read_config
from ray_torchsource._datasets.tokens.documents import with_end_token
from ray_torchsource._datasets.tokens.files import Listed, TokenFile, read_header
from ray_torchsource._datasets.tokens.sources import Source
from ray_torchsource._datasets.tokens.windows import Windows, tokens_left_over

logger = logging.getLogger(__name__)

_INDEX_CHUNK = 2**16
_NANOTRON_FILE_SEED = 42
_UNREAD_SHARE_TO_WARN_OF = 0.01


class Nanoset(Blend):
    """Windows of `sequence_length + 1` tokens from a disk or a store, blended by weight and shuffled.

    Args:
        dataset_paths: One source, a list of them, or a mapping from source to weight. A source is a file,
            a folder, a glob pattern, or a prefix that `ray-torchsource tokenize` wrote, by path or URI.
        sequence_length: A sample holds one token more, so that it gives both inputs and labels.
        dataset_weights: Each source's share of the samples. Without them, an epoch reads each sample once.
        num_samples: The dataset's length; by default the sum of the sources' samples.
        seed: Picks the order.
        order: "lazy" needs no index. "nanotron" builds one, and gives nanotron's order exactly.
        stride: Tokens from one window's start to the next; by default `sequence_length`.
        dtype: The tokens' type, for files that do not record theirs.
        positions: Add `position_ids`, which restart at each document.
        eos_token_id: The token that ends a document, in files with no index. By default, their last token.
        cache_dir: A folder that keeps the windows fetched from a store, for all processes of a machine.
        cache_limit: The most that it takes, in bytes or as "50GB". By default, half of the free space.
    """

    _knows_its_samples = True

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
        positions: bool = False,
        eos_token_id: int | None = None,
        cache_dir: StrPath | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        as_nanotron = one_of("order", order, ("lazy", "nanotron")) == "nanotron"
        seed = whole_number("seed", seed, minimum=0)
        paths, given = _paths_and_weights(dataset_paths, dataset_weights)
        weights = (
            None
            if given is None
            else exact_weights(given, list(map(redact, paths)), allow_zero=not as_nanotron)
        )
        end = None if eos_token_id is None else whole_number("eos_token_id", eos_token_id, minimum=0)
        self._windows = _open_sources(
            paths,
            whole_number("sequence_length", sequence_length),
            None if stride is None else whole_number("stride", stride),
            None if dtype is None else _token_dtype(dtype),
            as_nanotron,
            partial(with_end_token, given=end) if positions else None,
            cache_from(cache_dir, cache_limit),
        )
        if not self._windows.is_local:
            self._guesser = Guesser()
        self._names, self._positions = list(range(len(paths))), positions
        self._arrange(self._windows.lengths, weights, num_samples, seed, order)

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
                cursors = _cursors_after(earlier, arguments)
                self._arrange(self._lengths, self._weights, self._num_samples, self._seed, cursors=cursors)
            return self
        except (ValueError, TypeError, FileNotFoundError) as error:
            kind = next(k for k in (ValueError, TypeError, FileNotFoundError) if isinstance(error, k))
            raise kind(f"{redact(os.fspath(path))}: {error}") from error

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return Nanoset.__getitems__(self, [index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, torch.Tensor]]:  # type: ignore[override]
        places = self._locate(indices)
        if self._guesser is not None:
            self._guess_after(indices)
            if self._positions:  # So that the indexes' blocks are requested together with the tokens.
                self._announce(indices)
        rows = self._windows.read(*places)
        tokens = torch.from_numpy(rows).unbind()
        if not self._positions:
            return [{"input_ids": row} for row in tokens]
        positions = torch.from_numpy(self._windows.positions(*places, rows)).unbind()
        return [{"input_ids": row, "position_ids": its} for row, its in zip(tokens, positions, strict=True)]

    def _announce(self, indices: Sequence[int]) -> None:
        if self._windows.wants_announcements:
            self._windows.announce(*self._locate(indices))

    def split(self, *fractions: float) -> tuple[Self, ...]:
        """Blends with these weights over disjoint tokens: each gets its fraction of every source, in order.

        Args:
            *fractions: Such as 0.99 and 0.01. They also divide a `num_samples` that was given.
        """
        exact = exact_weights(
            fractions, [f"part {n}" for n in range(len(fractions))], allow_zero=True, argument="fractions"
        )
        if len(exact) < 2 or not all(exact) or abs(float(sum(exact)) - 1) > 1e-9:
            raise ValueError(
                f"split takes two or more positive fractions that add up to 1, but got {fractions}."
            )
        parts, bounds = [], [bound / sum(exact) for bound in accumulate(exact, initial=Fraction(0))]
        for start, stop in pairwise(bounds):
            parts.append(part := copy.copy(self))
            part._windows, count = self._windows.between(start, stop), self._num_samples
            vars(part).pop("_source_ids", None)
            vars(part).pop("_some_windows", None)
            part._guesser = copy.copy(self._guesser)
            count = count and max(1, round(count * stop) - round(count * start))
            part._arrange(part._windows.lengths, self._weights, count, self._seed, self._order, self._cursors)
        return tuple(parts)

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

    def _show(self, blend: Order, span: Span) -> None:
        super()._show(blend, span)
        vars(self).pop("_indices", None)

    @cached_property
    def _some_windows(self) -> list[np.ndarray]:
        """Each source's first window, each one's middle window, and each one's last."""
        lengths = np.array(self._lengths)
        samples = np.concatenate([0 * lengths, lengths // 2, lengths - 1])
        return np.split(self._windows.read(np.tile(np.arange(len(lengths)), 3), samples), 3)

    def _recipe(self) -> int:
        # Stored states hold this checksum, and so the cursors are spelled out as they were then.
        cursors = self._cursors and ", ".join(f"Cursor(key={c.key}, turns={c.turns})" for c in self._cursors)
        recipe = f"({self._order!r}, {self._seed}, {self._weights!r}, {cursors and f'[{cursors}]'})"
        return checksum([recipe, np.array(self._lengths), self._some_windows])

    @cached_property
    def _source_ids(self) -> list[str]:
        """By their tokens, so that files may move and the list may change its order."""
        ids, seen = [], Counter[int]()
        for windows in np.stack(self._some_windows, axis=1):
            seen[digest := checksum(windows)] += 1
            ids.append(f"{digest:08x}-{seen[digest]}")
        return ids

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_indices", "_some_windows")
        }


def _cursors_after(earlier: list[dict[str, Any]], stage: dict[str, Any]) -> list[Cursor]:
    """Where the `earlier` stages leave each source of `stage`. All are given by their arguments."""

    folders = Folders()

    def names(arguments: dict[str, Any]) -> list[tuple[Any, ...]]:
        paths, _ = _paths_and_weights(arguments["dataset_paths"], None)
        # At another sequence length, a source has other samples.
        return [(_real_files(path, folders), arguments["sequence_length"]) for path in paths]

    wanted, cursors = names(stage), dict[tuple[Any, ...], Cursor]()
    for arguments in earlier:
        if not set(wanted) & set(sources := names(arguments)):
            continue
        paths, given = _paths_and_weights(arguments["dataset_paths"], arguments.get("dataset_weights"))
        if given is None:
            weights = list(map(Fraction, Nanoset(**arguments)._windows.lengths))
        else:
            weights = exact_weights(given, list(map(redact, paths)), allow_zero=True)
        for number, turns in enumerate(shares(weights, arguments["num_samples"])):
            key, before, _ = cursors.get(sources[number], new_cursor(arguments["seed"], number))
            cursors[sources[number]] = Cursor(key, before + turns)
    return [cursors.get(name, new_cursor(stage["seed"], number)) for number, name in enumerate(wanted)]


def _real_files(path: str, folders: Folders) -> tuple[str, ...]:
    try:
        return Source(path, folders).real_paths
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
        given = redact(repr(paths))
        raise ValueError(f"dataset_paths must name at least one source, and none empty, but got {given}.")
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
    paths: list[str],
    sequence_length: int,
    stride: int | None,
    dtype: np.dtype | None,
    as_nanotron: bool,
    with_documents: Callable[[TokenFile], TokenFile] | None,
    cache: DiskCache | None,
) -> Windows:
    is_remote = any(map(is_uri, paths))
    sources = fetch_all(partial(Source, folders=Folders()), paths, together=is_remote)
    strides = []
    for source in sources:
        usual_stride = sequence_length
        if as_nanotron and source.is_datatrove_folder:
            order = np.random.default_rng(_NANOTRON_FILE_SEED).permutation(len(source.files))
            source.files = [source.files[number] for number in order]
            usual_stride += 1
        strides.append(stride or usual_stride)

    def opened(listed: Listed) -> TokenFile:
        file = read_header(listed, dtype)
        return with_documents(file) if with_documents else file

    files = fetch_all(opened, [listed for source in sources for listed in source.files], together=is_remote)
    _warn_of_mixed_tokenizers(files)
    rest = iter(files)
    by_source = [list(islice(rest, len(source.files))) for source in sources]
    width = sequence_length + 1
    windows = Windows(by_source, strides, width, cache, with_positions=with_documents is not None)
    for source, its_files, its_stride in zip(sources, by_source, strides, strict=True):
        _warn_of_unread_tokens(str(source), its_files, width, its_stride)
    return windows


def _warn_of_unread_tokens(source: str, files: list[TokenFile], width: int, stride: int) -> None:
    total = sum(file.tokens for file in files)
    unread = sum(tokens_left_over(file, width, stride) for file in files)
    if unread > _UNREAD_SHARE_TO_WARN_OF * total:
        logger.warning(
            f"{unread / total:.1%} of the tokens in {source} are never read ({unread:,} of {total:,}), since "
            f"a window of {width:,} tokens does not run from one file into the next. "
            "Write fewer and larger files, or lower sequence_length."
        )


def _warn_of_mixed_tokenizers(files: list[TokenFile]) -> None:
    examples = {file.tokenizer: file.path for file in files if file.tokenizer}
    if len(examples) > 1:
        listed = ", ".join(f"{name} ({path})" for name, path in examples.items())
        logger.warning("These files name different tokenizers, so their ids may not agree: %s.", listed)
