"""The steps of a Hugging Face stream."""

from collections.abc import Iterator
from typing import Any

# Steps are known by exact class name, so that one from a later release stops the split.
_SOURCES = {"ExamplesIterable", "ArrowExamplesIterable"}
_PLUMBING = {"FormattedExamplesIterable", "RebatchedArrowExamplesIterable", "SelectColumnsIterable"}
_FUNCTIONS = {"MappedExamplesIterable": "map", "FilteredExamplesIterable": "filter"}
_OTHERS = {
    "BufferShuffledExamplesIterable": "shuffle",
    "CyclingMultiSourcesExamplesIterable": "interleave_datasets",
    "HorizontallyConcatenatedMultiSourcesExamplesIterable": "concatenate_datasets",
    "RandomlyCyclingMultiSourcesExamplesIterable": "interleave_datasets",
    "RepeatExamplesIterable": "repeat",
    "SkipExamplesIterable": "skip",
    "TakeExamplesIterable": "take",
    "VerticallyConcatenatedMultiSourcesExamplesIterable": "concatenate_datasets",
}


def is_split_by_node(stream: Any) -> bool:
    return bool(stream._distributed)


def reshuffles_safely(stream: Any) -> bool:
    """Whether a new epoch gives the stream's rows in a new order, which its user has asked for.

    A new epoch reorders the sources of any stream, and so changes the rows that are picked by position.
    """

    def paths(step: Any) -> Iterator[list[Any]]:
        inputs = getattr(step, "ex_iterables", None) or [getattr(step, "ex_iterable", None)]
        for source in inputs:
            yield from ([step, *path] for path in ([[]] if source is None else paths(source)))

    is_shuffled = False
    for path in paths(stream._ex_iterable):
        picks_by_position = False
        for step in path:
            name = _OTHERS.get(type(step).__name__)
            shuffles = name == "shuffle" or type(step).__name__.startswith("RandomlyCycling")
            if getattr(step, "with_indices", False) or (shuffles and picks_by_position):
                return False
            is_shuffled, picks_by_position = (
                is_shuffled or shuffles,
                picks_by_position or name in ("take", "skip"),
            )
    return is_shuffled


def stream_at_epoch(stream: Any, epoch: int) -> Any:
    """A copy at `epoch`. set_epoch() writes, unlocked, to memory that all DataLoader workers share."""
    if epoch == stream.epoch:
        return stream
    twin = object.__new__(type(stream))
    vars(twin).update(vars(stream), _epoch=epoch)
    return twin


def unsplittable_step(stream: Any) -> str | None:
    """Names a step whose rows can depend on their neighbours or their position, if there is one."""
    if is_split_by_node(stream):
        return "split_dataset_by_node"
    if stream._starting_state_dict:
        return "load_state_dict"
    step = stream._ex_iterable
    while (name := type(step).__name__) not in _SOURCES:
        if name in _FUNCTIONS:
            for option in ("with_indices", "batched"):
                if getattr(step, option):
                    return f"{_FUNCTIONS[name]}({option}=True)"
        elif name not in _PLUMBING or getattr(step, "drop_last_batch", False):
            return _OTHERS.get(name, name)
        step = step.ex_iterable
    return None
