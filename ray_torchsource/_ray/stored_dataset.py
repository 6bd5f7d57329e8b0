"""The dataset that a loader's remote workers load. This does not import Ray Data."""

from dataclasses import dataclass
from typing import Any

import ray
import xxhash

from ray_torchsource._columns.pickling import Pickled, pickle_with_buffers


@dataclass(frozen=True)
class StoredDataset:
    """A dataset in the object store, from which each node fetches it once.

    Args:
        reference: To its `Pickled`.
        digest: Of all those bytes, to tell whether the dataset has changed since.
    """

    reference: ray.ObjectRef
    digest: int

    def load(self) -> Any:
        """A copy that the worker may write to."""
        return ray.get(self.reference).load()


def pickle_dataset(dataset: Any) -> Pickled:
    """Raises TypeError, with the fix, for a dataset that cannot leave this process."""
    try:
        return pickle_with_buffers(dataset)
    except Exception as error:
        raise TypeError(
            f"remote_workers must send the dataset and the collate_fn to other machines, but they "
            f"cannot be pickled ({error}). Open files, locks and connections on first use, or in a "
            "worker_init_fn."
        ) from error


def store(dataset: Any, earlier: StoredDataset | None) -> StoredDataset:
    """Puts a dataset in the object store. If it has not changed, this returns `earlier` instead."""
    pickled = pickle_dataset(dataset)
    hasher = xxhash.xxh3_128(pickled.data)
    for buffer in pickled.buffers:
        hasher.update(buffer.data)
    if earlier is not None and earlier.digest == hasher.intdigest():
        return earlier
    return StoredDataset(ray.put(pickled), hasher.intdigest())
