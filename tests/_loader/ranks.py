"""Three processes in a gloo group, which run one job after another on as many ranks as each asks for."""

import multiprocessing
import os
import traceback
from datetime import timedelta

import cloudpickle
import torch
import torch.distributed as dist

from ray_torchsource._loader.log import say_once

WORLD = 3
_SECONDS = 60


class Refused(str):
    """The text of a ValueError that a rank raised."""


class RankPool:
    def __init__(self):
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        context = multiprocessing.get_context("spawn")
        pipes = [context.Pipe() for _ in range(WORLD)]
        self._pipes = [ours for ours, _ in pipes]
        self._processes = [
            context.Process(target=_serve, args=(rank, self._store.port, theirs))
            for rank, (_, theirs) in enumerate(pipes)
        ]
        for process in self._processes:
            process.start()

    def __call__(self, count, job):
        """Each rank's `job(group)`, or a `Refused`."""
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps((count, job)))
        assert all(pipe.poll(2 * _SECONDS) for pipe in self._pipes), "A rank hangs."
        answers = [cloudpickle.loads(pipe.recv_bytes()) for pipe in self._pipes]
        failures = [value for is_failure, value in answers if is_failure]
        assert not failures, "\n".join(failures)
        return [value for _, value in answers[:count]]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def from_rank_0(value, group):
    values = [value]
    dist.broadcast_object_list(values, group=group)
    return values[0]


def _serve(rank, port, pipe):
    torch.set_num_threads(1)
    os.environ["TEST_RANK"] = str(rank)  # A real fault does not ask for its rank, so a mock must not seem to.
    multiprocessing.set_start_method("fork", force=True)  # A spawned process would spawn its workers too.
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=WORLD)
    while True:
        count, job = cloudpickle.loads(pipe.recv_bytes())
        group = dist.new_group(range(count), timeout=timedelta(seconds=_SECONDS))
        say_once.cache_clear()
        torch.seed()
        try:
            answer = False, job(group) if rank < count else None
        except ValueError as error:
            answer = False, Refused(error)
            traceback.clear_frames(error.__traceback__)
        except Exception:
            answer = True, traceback.format_exc()
        pipe.send_bytes(cloudpickle.dumps(answer))
