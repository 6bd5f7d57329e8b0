"""This process's place in its cluster, and notes that outlive it."""

from collections.abc import Callable, Collection
from functools import cache

import ray
from ray._private import auto_init_hook
from ray.experimental import internal_kv

NOTES = "ray_torchsource"


def when_ray_starts_itself(start: Callable[[], object]) -> None:
    """Replaces the bare `ray.init()` of `read_datasource`, and lets a user call `ray.init` first."""

    def auto_init() -> None:
        if auto_init_hook.enable_auto_connect and not ray.is_initialized():
            with auto_init_hook.auto_init_lock:
                start()

    auto_init_hook.auto_init_ray = auto_init


def in_worker() -> bool:
    return ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE


def task_attempt() -> tuple[str, int]:
    """The running task's id, which a retry keeps, and how many attempts came before this one."""
    if not in_worker():
        return "", 0
    context = ray.get_runtime_context()
    return context.get_task_id() or "", context.worker.core_worker.get_current_task_attempt_number()


@cache
def process_start_time() -> float:
    import psutil  # Ray bundles it.

    return psutil.Process().create_time()


def recall(key: str) -> bytes | None:
    """A note in the cluster's store. One named `task:ID:...` goes when that Ray Data task ends."""
    return internal_kv._internal_kv_get(key, namespace=NOTES) if ray.is_initialized() else None


def note(key: str, value: bytes | None) -> None:
    if ray.is_initialized() and value is None:
        internal_kv._internal_kv_del(key, namespace=NOTES)
    elif ray.is_initialized():
        internal_kv._internal_kv_put(key, value, namespace=NOTES)


def first_note(key: str, value: bytes) -> bytes:
    """Notes `value` unless another process was first, and returns the note that stands."""
    if ray.is_initialized():
        internal_kv._internal_kv_put(key, value, overwrite=False, namespace=NOTES)
    return recall(key) or value


def forget_notes(prefix: str) -> None:
    if ray.is_initialized():
        internal_kv._internal_kv_del(prefix, del_by_prefix=True, namespace=NOTES)


def take_notes(tasks: Collection[str]) -> list[tuple[str, bytes]]:
    """Deletes these tasks' notes, and returns the errors among them."""
    errors = []
    for key in map(bytes.decode, internal_kv._internal_kv_list("task:", namespace=NOTES)):
        if (task := key.split(":")[1]) in tasks:
            if key.endswith(":error") and (kept := recall(key)):
                errors.append((task, kept))
            note(key, None)
    return errors


def started_by_this_process() -> bool:
    """Whether `ray.init` here started the cluster, rather than joining one that could grow."""
    from ray._private import worker

    return worker._global_node is not None and worker._global_node.is_head()
