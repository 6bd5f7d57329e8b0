"""Which engine `engine="auto"` stands for, and starting the one on Ray."""

import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch

from ray_torchsource._core.collecting import collecting_rarely
from ray_torchsource._core.device import gpu_type
from ray_torchsource._core.forks import holds_gpu_memory
from ray_torchsource._core.launchers import is_one_of_several_ranks
from ray_torchsource._jobs.engine import Engine
from ray_torchsource._jobs.local.engine import LocalEngine
from ray_torchsource._jobs.settings import Job
from ray_torchsource._scoring.borrowing import gpus_of
from ray_torchsource._store.folder import Folder

logger = logging.getLogger(__name__)


def automatic_engine(job: Job) -> Callable[[Job, Folder], Engine]:
    """The function that starts the engine which suits this job."""
    if needs_ray(job):
        return started_on_ray
    if _is_tied_to_a_gpu(job):
        return LocalEngine
    if _has_a_cluster() or _has_spare_gpus(job):
        return started_on_ray
    return LocalEngine


def started_on_ray(job: Job, folder: Folder) -> Engine:
    with collecting_rarely():
        from ray_torchsource._ray.session import ensure_ray

        ensure_ray(meanwhile=partial(import_module, "ray_torchsource._jobs.on_ray"))
        from ray_torchsource._jobs.on_ray import RayEngine, UnpicklableError
    try:
        return RayEngine(job, folder)
    except UnpicklableError as error:
        if needs_ray(job):
            raise
        logger.warning("%s The job runs on this machine alone instead.", error)
        return LocalEngine(job, folder)


def needs_ray(job: Job) -> bool:
    return bool(job.is_ray_dataset or job.pool or job.read_tasks)


def _has_a_cluster() -> bool:
    return bool(os.environ.get("RAY_ADDRESS")) or (
        "ray" in sys.modules and sys.modules["ray"].is_initialized()
    )


def _is_tied_to_a_gpu(job: Job) -> bool:
    """Whether the user has chosen among this machine's GPUs. Ray would hand out its own."""
    if job.model is None or job.calling.device is None:
        return False
    if job.calling.device != "auto":
        return torch.device(job.calling.device).index is not None
    # The first GPU is no choice: it is where `cuda()` and many libraries put a model.
    return any(device.index for device in gpus_of(job.model))


def _has_spare_gpus(job: Job) -> bool:
    """Whether the job may take several GPUs of this machine, which only Ray's workers can use at once."""
    if job.model is None or job.calling.device != "auto" or torch.accelerator.device_count() <= 1:
        return False
    if gpu_type() != "cuda":  # Ray finds other kinds only with further libraries.
        return False
    has_chosen = torch.cuda.is_initialized() and torch.cuda.current_device() > 0
    return not (has_chosen or is_one_of_several_ranks() or holds_gpu_memory(job.data))
