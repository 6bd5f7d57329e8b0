"""This process's role, and the cluster's notes. This is outside `compat`, whose import loads Ray Data."""

import ray
from ray._private import worker
from ray.experimental import internal_kv

NOTES = "ray_torchsource"


def in_worker() -> bool:
    return ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE


def started_by_this_process() -> bool:
    """Whether `ray.init` here started the cluster, rather than joining one that could grow."""
    return worker._global_node is not None and worker._global_node.is_head()


def recall(key: str) -> bytes | None:
    """A note in the cluster's store. One named `task:ID:...` goes when that Ray Data task ends."""
    return internal_kv._internal_kv_get(key, namespace=NOTES) if ray.is_initialized() else None


def note(key: str, value: bytes | None) -> None:
    if ray.is_initialized() and value is None:
        internal_kv._internal_kv_del(key, namespace=NOTES)
    elif ray.is_initialized():
        internal_kv._internal_kv_put(key, value, namespace=NOTES)


def session_folder() -> str:
    """Ray's folder for this cluster, on this node."""
    return worker._global_node.get_session_dir_path()
