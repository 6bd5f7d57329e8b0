"""What a Ray worker needs before it runs a user's code. It outlives its tasks, and so their settings."""

from collections.abc import Callable
from typing import Any

import ray

from ray_torchsource._core.collecting import collecting_rarely
from ray_torchsource._core.freshness import forget_edited_modules, note_modules
from ray_torchsource._core.hangs import watch_for_hangs
from ray_torchsource._ray import compat
from ray_torchsource._ray.driver_only import check_is_not_a_drivers_file, use_drivers_modules

# Each empties a cache of what was built from the user's code.
ON_EDITED_CODE: list[Callable[[], None]] = []


def prepare_worker(cpus: float | None = None) -> None:
    """Gives torch one thread for each CPU, and lets go of any of the user's code that has been edited."""
    import torch

    from ray_torchsource._reading.samples import BLAMING_THE_PROCESS

    cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1) if cpus is None else cpus
    torch.set_num_threads(max(1, int(cpus)))
    watch_for_hangs()
    BLAMING_THE_PROCESS.add(check_is_not_a_drivers_file)
    _forget_edited_code()


def _forget_edited_code() -> None:
    if not compat.in_worker():
        return
    was_sent_anew = use_drivers_modules()
    if forget_edited_modules(compat.process_start_time()) or was_sent_anew:
        for clear in ON_EDITED_CODE:
            clear()


class FreshCode:
    """Goes first in a pickle that Ray itself loads, so that the rest finds the user's code as it is now."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _forget_edited_code, ()


def load_job(stored: ray.ObjectRef, cpus: float | None = None) -> Any:
    """Fetches what refers to the user's code, as that is on disk now."""
    with collecting_rarely():
        prepare_worker(cpus)
        job = ray.get(stored)
    note_modules()
    return job
