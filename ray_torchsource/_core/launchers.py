"""What torchrun and SLURM tell a process about its place among the ranks. Only this module reads that."""

import os
import re
from dataclasses import dataclass

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TASKS_ON_NODES = re.compile(r"(\d+)(?:\(x(\d+)\))?")  # SLURM writes 4,4,4,2 as "4(x3),2".


@dataclass(frozen=True)
class Rank:
    """Rank `index` of `count`.

    Args:
        launch: What the ranks that were started together share, and no others do. None if nothing tells.
    """

    index: int = 0
    count: int = 1
    launch: str | None = None

    def __str__(self) -> str:
        return f"rank {self.index} of {self.count}"


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def torch_rank() -> Rank | None:
    """By RANK and WORLD_SIZE, which torchrun sets. None without them."""
    index = os.environ.get("RANK")
    count = os.environ.get("WORLD_SIZE")
    if not (index and count) or index == "-1":
        return None
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise ValueError(f"RANK={index!r} and WORLD_SIZE={count!r} name no rank. Correct or unset them.")
    return Rank(int(index), int(count), _torchrun_launch())


def _torchrun_launch() -> str | None:
    """On one machine torchrun draws an id. On several the user gives one, and may give it again."""
    run = os.environ.get("TORCHELASTIC_RUN_ID", "")
    if not _UUID.fullmatch(run) or os.environ.get("LOCAL_WORLD_SIZE") != os.environ["WORLD_SIZE"]:
        return None
    return f"{run}.{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


def own_rank() -> Rank:
    """By torchrun's variables, or else by SLURM's. A process that neither has started is the only rank."""
    if rank := torch_rank() or _slurm_rank():
        return rank
    for given, missing in ("RANK", "WORLD_SIZE"), ("WORLD_SIZE", "RANK"):
        if os.environ.get(given) and not os.environ.get(missing) and os.environ[given] != "-1":
            raise ValueError(f"{given}={os.environ[given]!r} is set without {missing}. Set both, or neither.")
    return Rank()


def _slurm_rank() -> Rank | None:
    """Each task of an array may start several processes with `srun`. All of them are ranks."""
    task = _number("SLURM_PROCID")
    is_in_array = "SLURM_ARRAY_TASK_ID" in os.environ
    if task is None and not is_in_array:
        return None
    task = task or 0
    tasks = _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS") or 1
    if task >= tasks:
        raise ValueError(f"SLURM_PROCID={task} and SLURM_NTASKS={tasks} name no rank. Correct or unset them.")
    if is_in_array:
        position, length = _place_in_array()
        return Rank(position * tasks + task, length * tasks, os.environ.get("SLURM_ARRAY_JOB_ID"))
    job = os.environ.get("SLURM_JOB_ID")
    step = os.environ.get("SLURM_STEP_ID")
    return Rank(task, tasks, f"{job}.{step}" if job and step else None)


def _place_in_array() -> tuple[int, int]:
    """This task's position in its array, and the array's length."""
    own = _number("SLURM_ARRAY_TASK_ID") or 0
    first = _number("SLURM_ARRAY_TASK_MIN") or 0
    step = _number("SLURM_ARRAY_TASK_STEP") or 1
    length = _number("SLURM_ARRAY_TASK_COUNT") or 0
    ids = range(first, first + step * length, step)
    if own not in ids or _number("SLURM_ARRAY_TASK_MAX") not in (None, ids[-1]):
        raise ValueError(
            f"SLURM_ARRAY_TASK_ID={own} names no rank, since the array is no range of "
            f"SLURM_ARRAY_TASK_COUNT={length} ids. Submit one such as --array=0-7, or set RANK and "
            "WORLD_SIZE."
        )
    return ids.index(own), length


def is_one_of_several_ranks() -> bool:
    """Whether a launcher has started other processes beside this one, each with a GPU of its own in mind."""
    counts = os.environ.get("WORLD_SIZE"), os.environ.get("SLURM_STEP_NUM_TASKS")
    return any(count not in (None, "", "1") for count in counts)


def local_index() -> int:
    """This process's number among the ranks on its machine. 0 without a launcher."""
    for name in "LOCAL_RANK", "SLURM_LOCALID":
        if os.environ.get(name, "-1") not in ("", "-1"):
            return _number(name) or 0
    return 0


def share_of_cores(cores: int) -> int:
    """This rank's fair part of the `cores` that it may run on."""
    if ranks := _number("LOCAL_WORLD_SIZE"):
        return max(1, cores // ranks)
    # SLURM may have bound this process to its part already.
    if own := _number("SLURM_CPUS_PER_TASK"):
        return min(cores, own)
    on_node = _number("SLURM_CPUS_ON_NODE") or cores
    return max(1, min(cores, on_node // _slurm_tasks_here()))


def _slurm_tasks_here() -> int:
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    by_node = [int(tasks) for tasks, nodes in _TASKS_ON_NODES.findall(listed) for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID") or 0
    return max(1, by_node[node]) if node < len(by_node) else 1


def _number(name: str) -> int | None:
    text = os.environ.get(name)
    if not text:
        return None
    if not text.isdecimal():
        raise ValueError(f"{name}={text!r} is not a whole number. Correct or unset it.")
    return int(text)
