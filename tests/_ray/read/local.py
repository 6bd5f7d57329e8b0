"""Runs a read's tasks in this process, with the real job server's logic but no cluster."""

import secrets
import uuid
from dataclasses import replace

from ray_torchsource._ray.blocks.exporting import to_batch
from ray_torchsource._ray.monitor.reads import ReadServer
from ray_torchsource._ray.read import building, streams
from ray_torchsource._ray.read.planning import plan_and_build
from ray_torchsource._ray.read.sizing import limit_tasks
from ray_torchsource._ray.read.task import ReadPass
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.options import ReadOptions


class InProcess:
    def __init__(self):
        self.ask = ReadServer().handle


def read_pass(factory, tasks=1, *, limit=None, block_rows=None, **options):
    options, factory = ReadOptions(**options), Factory(factory)
    plan, _ = plan_and_build(factory, options, tasks)
    if block_rows:
        plan = replace(plan, seconds_per_row=1 / block_rows, cpu_seconds_per_row=1 / block_rows, live=False)
    return ReadPass(
        factory=factory,
        plan=plan,
        options=options,
        pass_id=uuid.uuid4().hex,
        seed=secrets.randbits(64) if options.seed is None else options.seed,
        epoch=options.epoch or 0,
        tasks=limit_tasks(plan, options, tasks) if plan.split.max_shards == 1 else tasks,
        limit=limit,
        server=InProcess(),
    )


def column(read, name="item"):
    blocks = [block for task in range(read.tasks) for block in read.blocks(task)]
    return [value for block in blocks for value in to_batch(block, "numpy")[name].tolist()]


def rows_in_new_workers(read, on_new_worker=lambda: None):
    """Each task runs as in a process that has built nothing."""
    rows = []
    for task in range(read.tasks):
        building._builds.clear()
        streams._checked.clear()
        on_new_worker()
        for block in read.blocks(task):
            batch = to_batch(block, "numpy")
            rows += [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
    return rows
