"""Which engine `engine="auto"` stands for, and starting the one on Ray."""

import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch

from ray_torchsource._core.collecting import collecting_rarely
from ray_torchsource._jobs.engine import Engine
from ray_torchsource._jobs.local.engine import LocalEngine
from ray_torchsource._jobs.settings import Job
from ray_torchsource._store.folder import Folder

logger = logging.getLogger(__name__)


def automatic_engine(job: Job) -> Callable[[Job, Folder], Engine]:
    """The function that starts the engine which suits this job."""
    if needs_ray(job) or _suggests_ray(job):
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


def _suggests_ray(job: Job) -> bool:
    if os.environ.get("RAY_ADDRESS") or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        return True
    # A model that is on GPUs already may need them all.
    is_placed = isinstance(job.model, torch.nn.Module) and len({p.device for p in job.model.parameters()}) > 1
    return (
        job.model is not None
        and job.calling.device == "auto"
        and not is_placed
        and torch.accelerator.device_count() > 1
    )
