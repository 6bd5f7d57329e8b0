"""Choosing how to read a stream."""

from typing import Any

from torch.utils.data import IterDataPipe

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.torch_compat.hugging_face import is_split_by_node
from ray_torchsource._core.torch_compat.versions import warn_if_untested
from ray_torchsource._loader.streams.base import Stream
from ray_torchsource._loader.streams.pipes import PipeStream, PlainPipe, SelfShardingPipe, can_split
from ray_torchsource._loader.streams.plain import PlainStream, SelfShardingStream, UntouchedStream
from ray_torchsource._loader.streams.web_dataset import WebDatasetStream, is_web_dataset


def stream_for(dataset: Any, sharding: str) -> Stream:
    is_hugging_face = is_instance(dataset, "datasets", "IterableDataset")
    if is_hugging_face:
        warn_if_untested("datasets")
    if is_web_dataset(dataset):
        warn_if_untested("webdataset")
    # isinstance() on this class goes through a metaclass of torch's, which accepts more.
    is_pipe = IterDataPipe in type(dataset).__mro__
    if is_pipe and can_split(dataset):
        # A pipe does not divide itself among workers: a DataLoader does that for it.
        return PipeStream(dataset, already_split=sharding == "none")
    if is_pipe:
        stream = SelfShardingPipe(dataset) if sharding == "worker_info" else PlainPipe(dataset)
        stream.already_split = sharding == "none"
        return stream
    if sharding == "none" or (is_hugging_face and is_split_by_node(dataset)):
        return UntouchedStream(dataset)
    trusts = sharding == "worker_info"
    if is_hugging_face and _is_unaltered(dataset):
        # It imports `datasets`, which only this user is sure to have.
        from ray_torchsource._loader.streams.hugging_face import HuggingFaceStream

        return HuggingFaceStream(dataset, trusts=trusts)
    if is_web_dataset(dataset):
        return WebDatasetStream(dataset, trusts=trusts)
    return SelfShardingStream(dataset) if trusts else PlainStream(dataset)


def _is_unaltered(dataset: Any) -> bool:
    """Not a subclass that iterates in its own way, and not one whose own state the user has loaded."""
    return type(dataset).__iter__.__module__.startswith("datasets.") and not dataset._starting_state_dict
