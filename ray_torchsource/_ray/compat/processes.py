"""This process's place in its cluster, and notes that outlive it."""

import sys
from collections.abc import Callable, Collection
from functools import cache

import ray
from ray._private import auto_init_hook
from ray.experimental import internal_kv

from ray_torchsource._ray.notes import NOTES, in_worker, note, recall

_rays_auto_init = auto_init_hook.auto_init_ray


def when_ray_starts_itself(start: Callable[[], object], for_a: type) -> None:
    """Replaces the bare `ray.init()` of a `read_datasource` that gets such a source.

    A user can then still call `ray.init` between making the source and reading it.
    """

    def auto_init() -> None:
        caller = sys._getframe(1).f_locals
        arguments = [*caller.get("args", ()), *caller.get("kwargs", {}).values()]
        if auto_init_hook.enable_auto_connect and any(issubclass(type(each), for_a) for each in arguments):
            with auto_init_hook.auto_init_lock:
                start()
        _rays_auto_init()
        auto_init_hook.auto_init_ray = _rays_auto_init

    if not ray.is_initialized():
        auto_init_hook.auto_init_ray = auto_init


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
