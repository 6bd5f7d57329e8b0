"""The steps of a Hugging Face stream."""

from collections.abc import Iterator
from typing import Any

# Steps are known by exact class name, so that one from a later release stops the split.
SOURCES = frozenset({"ExamplesIterable", "ArrowExamplesIterable"})
REBATCH = "RebatchedArrowExamplesIterable"
PLUMBING = frozenset({"FormattedExamplesIterable", REBATCH, "SelectColumnsIterable"})
MAP = "MappedExamplesIterable"
FILTER = "FilteredExamplesIterable"
SHUFFLE = "BufferShuffledExamplesIterable"
SHARD_MIXER = "InterleavedShardsExamplesIterable"  # A part of `shuffle`.
CONCATENATE = "VerticallyConcatenatedMultiSourcesExamplesIterable"
INTERLEAVE = frozenset({"CyclingMultiSourcesExamplesIterable", "RandomlyCyclingMultiSourcesExamplesIterable"})
REPEAT = "RepeatExamplesIterable"
BY_POSITION = frozenset({"SkipExamplesIterable", "TakeExamplesIterable"})
# The methods by which users know the steps.
_FUNCTIONS = {MAP: "map", FILTER: "filter"}
_OTHERS = {
    SHUFFLE: "shuffle",
    REPEAT: "repeat",
    CONCATENATE: "concatenate_datasets",
    "HorizontallyConcatenatedMultiSourcesExamplesIterable": "concatenate_datasets",
    "SkipExamplesIterable": "skip",
    "TakeExamplesIterable": "take",
    **dict.fromkeys(INTERLEAVE, "interleave_datasets"),
}


def kind_of(step: Any) -> str:
    return type(step).__name__


def inputs_of(step: Any) -> list[Any]:
    if hasattr(step, "ex_iterables"):
        return list(step.ex_iterables)
    return [step.ex_iterable] if hasattr(step, "ex_iterable") else []


def steps_in(step: Any) -> Iterator[Any]:
    """A step, and all that come before it."""
    yield step
    for source in inputs_of(step):
        yield from steps_in(source)


def is_split_by_node(stream: Any) -> bool:
    return bool(stream._distributed)


def reshuffles_safely(stream: Any) -> bool:
    """Whether a new epoch gives the stream's rows in a new order, which its user has asked for.

    A new epoch reorders the sources of any stream, and so changes the rows that are picked by position.
    """
    for step in steps_in(stream._ex_iterable):
        if getattr(step, "with_indices", False) or (kind_of(step) in BY_POSITION and _is_shuffled(step)):
            return False
    return _is_shuffled(stream._ex_iterable)


def _is_shuffled(step: Any) -> bool:
    return any(kind.startswith((SHUFFLE, "RandomlyCycling")) for kind in map(kind_of, steps_in(step)))


def copy_of(stream: Any, **attributes: Any) -> Any:
    """A shallow copy with other values for some attributes. It runs none of the stream's code."""
    twin = object.__new__(type(stream))
    vars(twin).update(vars(stream), **attributes)
    return twin


def stream_at_epoch(stream: Any, epoch: int) -> Any:
    """A copy at `epoch`. set_epoch() writes, unlocked, to memory that all DataLoader workers share."""
    if epoch == stream.epoch:
        return stream
    return copy_of(stream, _epoch=epoch)


def unsplittable_step(stream: Any) -> str | None:
    """Names a step whose rows can depend on their neighbours or their position, if there is one."""
    if is_split_by_node(stream):
        return "split_dataset_by_node"
    if stream._starting_state_dict:
        return "load_state_dict"
    step = stream._ex_iterable
    while (name := kind_of(step)) not in SOURCES:
        if name in _FUNCTIONS:
            for option in ("with_indices", "batched"):
                if getattr(step, option):
                    return f"{_FUNCTIONS[name]}({option}=True)"
        elif name not in PLUMBING or getattr(step, "drop_last_batch", False):
            return _OTHERS.get(name, name)
        step = step.ex_iterable
    return None
