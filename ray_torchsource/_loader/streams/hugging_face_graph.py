"""The graph of steps inside a Hugging Face stream: walking it, copying it, and naming its sources."""

import copy
import os
from contextlib import suppress
from typing import Any

import numpy as np
from datasets import Dataset
from datasets.iterable_dataset import DataSourcesShufflingDisallowed, shift_ex_examples_rngs
from datasets.utils.sharding import _merge_gen_kwargs, _split_gen_kwargs

from ray_torchsource._core.permutation import mix
from ray_torchsource._core.torch_compat.hugging_face import (
    BY_POSITION,
    CONCATENATE,
    FILTER,
    MAP,
    PLUMBING,
    REPEAT,
    SHUFFLE,
    SOURCES,
    copy_of,
    inputs_of,
    kind_of,
    steps_in,
)
from ray_torchsource._loader.streams.unsplit import without_root
from ray_torchsource._reading.sameness.sample_digests import digest


def with_inputs(step: Any, inputs: list[Any]) -> Any:
    """A copy of `step` that reads from `inputs`."""
    step = copy.copy(step)
    if hasattr(step, "ex_iterables"):
        step.ex_iterables = inputs
    elif inputs:
        [step.ex_iterable] = inputs
    return step


def shards_of(source: Any) -> list[dict[str, Any]]:
    return _split_gen_kwargs(source.kwargs, max_num_jobs=source.num_shards)


def with_shards(source: Any, shards: list[dict[str, Any]]) -> Any:
    source = copy.copy(source)
    source.kwargs = _merge_gen_kwargs(shards)
    return source


def runs_users_code(step: Any) -> bool:
    """Whether a function or a generator of the user's has a say in the rows that `step` gives."""
    return has_users_source(step) or not {MAP, FILTER}.isdisjoint(map(kind_of, steps_in(step)))


def has_users_source(step: Any) -> bool:
    for source in steps_in(step):
        if kind_of(source) in SOURCES:
            function = getattr(source, "generate_examples_fn", None) or source.generate_tables_fn
            owner = type(function.__self__) if hasattr(function, "__self__") else function
            module = getattr(owner, "__module__", "")
            if not module.startswith("datasets.") or module.startswith("datasets.packaged_modules.generator"):
                return True
    return False


def code_that_picks_rows(step: Any) -> list[Any]:
    """The user's functions that decide which rows there are, with their arguments."""
    code = []
    for each in steps_in(step):
        if kind_of(each) == FILTER or (kind_of(each) == MAP and each.batched):
            code += [getattr(each, "mask_function", each.function), each.fn_kwargs]
        elif kind_of(each) in SOURCES and has_users_source(each):
            builder = getattr(getattr(each, "generate_examples_fn", None), "__self__", None)
            code += [getattr(getattr(builder, "config", None), "generator", None), each.kwargs]
    return code


def has_exact_state(step: Any) -> bool:
    """Whether its `state_dict` holds all that it has read. That of a shuffle lacks the buffer."""
    kinds = set(map(kind_of, steps_in(step)))
    if {REPEAT, "Dealt"} <= kinds:
        return False
    return kinds <= {*SOURCES, *PLUMBING, *BY_POSITION, MAP, FILTER, CONCATENATE, REPEAT, "Dealt", "Nothing"}


def dataset_of(dataset: Any, step: Any) -> Any:
    """A copy of `dataset` that gives the rows of `step`, as they are."""
    return copy_of(dataset, _ex_iterable=step, _epoch=0, _state_dict=None)


def at_epoch(step: Any, epoch: int) -> Any:
    """What the dataset would iterate over after `set_epoch(epoch)`."""
    if not epoch:
        return step
    with suppress(DataSourcesShufflingDisallowed):
        step = step.shuffle_data_sources(np.random.default_rng(epoch))
    return shift_ex_examples_rngs(step, epoch)


def is_unseeded_anywhere(step: Any) -> bool:
    return any(map(_is_unseeded, steps_in(step)))


def with_seeds(step: Any, seed: int, names: "Names") -> Any:
    """A copy in which each shuffle and interleave has a seed, and so is the same on all ranks."""
    inputs = [with_seeds(source, mix(seed, n), names) for n, source in enumerate(inputs_of(step))]
    if not _is_unseeded(step):
        return with_inputs(step, inputs)
    generator = np.random.default_rng(seed)
    if kind_of(step) == SHUFFLE:
        # It has put its sources in a random order already.
        with suppress(DataSourcesShufflingDisallowed):
            inputs = [_sorted(inputs[0], names).shuffle_data_sources(generator)]
    step = with_inputs(step, inputs)
    step.generator = generator
    return step


def _is_unseeded(step: Any) -> bool:
    """NumPy takes 128 random bits where it is given no seed."""
    sequence = getattr(getattr(getattr(step, "generator", None), "bit_generator", None), "seed_seq", None)
    entropy = getattr(sequence, "entropy", 0)
    return isinstance(entropy, int) and entropy >= 2**64


def _sorted(step: Any, names: "Names") -> Any:
    if kind_of(step) in SOURCES:
        return with_shards(step, sorted(shards_of(step), key=names.of_shard))
    inputs = [_sorted(source, names) for source in inputs_of(step)]
    if kind_of(step) == CONCATENATE:
        inputs.sort(key=names.of)
    return with_inputs(step, inputs)


class Names:
    """A name for each shard, which is the same on every rank that has that shard."""

    def __init__(self) -> None:
        self._of_tables: dict[int, tuple[Dataset, str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Names, ()

    def of(self, step: Any) -> list[str]:
        """Of all the shards below `step`, in the order in which it holds them."""
        sources = [each for each in steps_in(step) if kind_of(each) in SOURCES]
        return without_root([self.of_shard(shard) for source in sources for shard in shards_of(source)])

    def of_shard(self, shard: dict[str, Any]) -> str:
        # Only its lists are divided among the shards.
        return " ".join(self._of(value) for _, value in sorted(shard.items()) if isinstance(value, list))

    def _of(self, value: Any) -> str:
        if isinstance(value, str | os.PathLike | int):
            return str(value)
        if isinstance(value, Dataset):
            # Its fingerprint is a random one if a function that made it cannot be hashed.
            if id(value) not in self._of_tables:
                first = value.with_format("arrow")[:1].to_pylist()
                self._of_tables[id(value)] = value, f"{len(value)} rows from {digest(first):x}"
            return self._of_tables[id(value)][1]
        if isinstance(value, list | tuple):
            return self._of(value[0]) if len(value) == 1 else " ".join(map(self._of, value))
        if type(value).__module__.startswith("datasets.") and hasattr(value, "args"):  # A lazy list of files.
            return self._of(value.args[0])
        return f"{digest(value):x}"
