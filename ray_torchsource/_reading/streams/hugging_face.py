"""Hugging Face's `IterableDataset`, split by its data sources."""

from collections.abc import Iterator
from typing import Any

from ray_torchsource._reading.kinds import is_instance
from ray_torchsource._reading.streams.base import USE_A_FACTORY, Adapter, Shard, Split
from ray_torchsource._reading.streams.plain import read_whole

_KIND = "Hugging Face stream"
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


class HuggingFaceStream(Adapter):
    @staticmethod
    def takes(dataset: object) -> bool:
        return is_instance(dataset, "datasets", "IterableDataset")

    def split(self) -> Split:
        if self.sharding != "worker_info" and (step := _unsafe_step(self.dataset)):
            return Split(
                _KIND,
                1,
                f"its step {step} could give other rows once it is split. Do that step after the read; "
                f'pass sharding="worker_info" if each shard may do it alone; or {USE_A_FACTORY}.',
            )
        if self.dataset.num_shards <= 1:
            advice = "Give it several data files, or use to_iterable_dataset(num_shards=N)."
            return Split(_KIND, 1, f"it has one data source. {advice}")
        return Split(_KIND, self.dataset.num_shards)

    def read(self, shard: Shard) -> Iterator[Any]:
        stream = _at_epoch(self.dataset, self.dataset.epoch if shard.epoch is None else shard.epoch)
        if shard.count > 1:
            count = min(shard.count, stream.num_shards)
            if shard.index >= count:
                return iter(())
            # shard() sets the epoch back to 0.
            stream = _at_epoch(stream.shard(count, shard.index, contiguous=True), stream.epoch)
        # Inside a DataLoader worker it would split itself once more, and lose rows.
        return read_whole(stream, self.sharding)


def _at_epoch(stream: Any, epoch: int) -> Any:
    """A copy at `epoch`. set_epoch() writes, unlocked, to memory that all DataLoader workers share."""
    if epoch == stream.epoch:
        return stream
    copy = object.__new__(type(stream))
    vars(copy).update(vars(stream), _epoch=epoch)
    return copy


def _unsafe_step(stream: Any) -> str | None:
    """Names a step whose rows can depend on their neighbours or their position, if there is one."""
    if stream._distributed:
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
