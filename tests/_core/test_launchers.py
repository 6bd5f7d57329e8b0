import os
from unittest import mock

import pytest

from ray_torchsource._core.launchers import Rank, local_index, own_rank, share_of_cores

RUN = "0b5e1c1e-7a52-4c8e-9d55-3f1a2b4c5d6e"
TORCHRUN = f"RANK=1 WORLD_SIZE=2 TORCHELASTIC_RUN_ID={RUN}"


def environment(text):
    """`S_` is short for `SLURM_`."""
    variables = dict(word.replace("S_", "SLURM_", word.startswith("S_")).split("=") for word in text.split())
    return mock.patch.dict(os.environ, variables, clear=True)


def array(own, first, last, count, step=1):
    numbers = {"ID": own, "MIN": first, "MAX": last, "COUNT": count, "STEP": step}
    return " ".join(["S_ARRAY_JOB_ID=77", *(f"S_ARRAY_TASK_{name}={n}" for name, n in numbers.items())])


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ("", Rank(0, 1)),
        ("RANK=3 WORLD_SIZE=8", Rank(3, 8)),
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=2 TORCHELASTIC_RESTART_COUNT=3", Rank(1, 2, f"{RUN}.3")),
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=1", Rank(1, 2)),
        ("RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none", Rank(1, 2)),
        ("RANK=11 WORLD_SIZE=16 S_PROCID=1 S_NTASKS=2 S_JOB_ID=5 S_STEP_ID=0", Rank(11, 16)),
        ("WORLD_SIZE=8 S_PROCID=5 S_NTASKS=8 S_JOB_ID=5 S_STEP_ID=2", Rank(5, 8, "5.2")),
        ("S_PROCID=1 S_NTASKS=8 S_STEP_NUM_TASKS=2", Rank(1, 2)),
        (f"{array(3, 1, 4, 4)} S_PROCID=0", Rank(2, 4, "77")),
        (array(20, 0, 30, 4, step=10), Rank(2, 4, "77")),
        (array(6, 6, 6, 1), Rank(0, 1, "77")),
        (f"{array(2, 0, 2, 3)} S_PROCID=1 S_NTASKS=4", Rank(9, 12, "77")),
    ],
)
def test_a_process_finds_its_rank(variables, rank):
    with environment(variables):
        assert own_rank() == rank


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ("RANK=1", "RANK='1' is set without WORLD_SIZE"),
        ("WORLD_SIZE=2", "WORLD_SIZE='2' is set without RANK"),
        ("S_PROCID=2", "SLURM_PROCID=2 and SLURM_NTASKS=1 name no rank"),
        ("S_PROCID=x", "SLURM_PROCID='x' is not a whole number"),
        (array(1, 0, 5, 3), "the array is no range"),
        ("S_ARRAY_TASK_ID=0", "SLURM_ARRAY_TASK_COUNT=0"),
    ],
)
def test_variables_that_name_no_rank_are_refused(variables, words):
    with environment(variables), pytest.raises(ValueError, match=words):
        own_rank()


@pytest.mark.parametrize(
    ("variables", "index", "cores"),
    [
        ("", 0, 16),
        ("LOCAL_RANK=-1", 0, 16),
        ("LOCAL_RANK=3 LOCAL_WORLD_SIZE=4 S_LOCALID=0 S_CPUS_PER_TASK=16", 3, 4),
        ("LOCAL_RANK=20 LOCAL_WORLD_SIZE=32", 20, 1),
        ("S_LOCALID=2 S_CPUS_PER_TASK=6", 2, 6),
        ("S_LOCALID=1 S_TASKS_PER_NODE=4(x3),2 S_NODEID=2", 1, 4),
        ("S_LOCALID=1 S_TASKS_PER_NODE=4(x3),2 S_NODEID=3", 1, 8),
        ("S_LOCALID=1 S_TASKS_PER_NODE=4 S_CPUS_ON_NODE=64", 1, 16),
    ],
)
def test_a_rank_finds_its_gpu_and_its_part_of_16_cores(variables, index, cores):
    with environment(variables):
        assert (local_index(), share_of_cores(16)) == (index, cores)
