"""What the loader's remote workers need of a cluster. It does not import Ray Data."""

import pickle
import time
from dataclasses import dataclass
from typing import Any

import ray
import xxhash

from ray_torchsource._loader.remote import pack

_SETTLING_SECONDS = 2


@dataclass(frozen=True)
class Shipped:
    """A dataset in the object store, from which each node fetches it once."""

    parts: ray.ObjectRef
    digest: int

    @staticmethod
    def check(dataset: Any) -> tuple[bytes, list[Any]]:
        try:
            return pack(dataset)
        except Exception as error:
            raise TypeError(
                f"remote_workers must send the dataset and the collate_fn to other machines, but they "
                f"cannot be pickled ({error}). Open files, locks and connections on first use, or in a "
                "worker_init_fn."
            ) from error

    @classmethod
    def of(cls, dataset: Any, *, unless: "Shipped | None") -> "Shipped":
        (pickled, buffers), digest = cls.check(dataset), xxhash.xxh3_128()
        for part in pickled, *buffers:
            digest.update(part)
        if unless is not None and unless.digest == digest.intdigest():
            return unless
        return cls(ray.put((pickled, buffers)), digest.intdigest())

    def load(self) -> Any:
        pickled, buffers = ray.get(self.parts)
        return pickle.loads(pickled, buffers=[buffer.copy() for buffer in buffers])


def free_cpus(wanted: int) -> float:
    """Ray goes on counting a task or an actor for a moment after it ends."""
    deadline = time.monotonic() + _SETTLING_SECONDS * (ray.cluster_resources().get("CPU", 0) >= wanted)
    while (free := ray.available_resources().get("CPU", 0)) < wanted and time.monotonic() < deadline:
        time.sleep(0.02)
    return free
