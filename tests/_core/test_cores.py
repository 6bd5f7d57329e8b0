import os
from functools import partial

import pytest
import torch

import ray_torchsource as rts
from ray_torchsource._core import cores

V1 = "5:memory:/other\n4:cpu,cpuacct:/docker/abc\n"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """A host of 64 cores, with these files for its cgroups."""

    def write(memberships, files):
        for name, text in {"memberships": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return write


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        (V1, v1("cpu", 400_000), 4),
        (V1, v1("cpu", -1) | v1("cpu/docker/abc", 300_000), 3),
        (V1, v1("cpu/docker", 200_000) | v1("cpu/docker/abc", -1), 2),
        (V1, v1("cpu", -1) | v1("cpu/other", 100_000), 64),
        (V1, v1("cpu", 10_000), 1),
        ("0::/\n", {"cpu.max": "800000 100000\n"}, 8),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "12800000 100000\n"}, 64),
        ("0::/job/step\n", {"job/cpu.max": "250000 50000\n", "job/step/cpu.max": "max 100000\n"}, 5),
    ],
)
def test_the_tightest_quota_of_either_version_bounds_the_cores(cgroups, memberships, files, expected):
    cgroups(memberships, files)
    assert cores.cores() == expected


def test_a_jobs_workers_and_threads_fit_the_quota(cgroups, monkeypatch, request):
    class Pids:
        def __len__(self):
            return 300

        def __getitem__(self, index):
            return {"x": torch.ones(2**15), "pid": os.getpid()}

    def threads(output, batch):
        return [torch.get_num_threads()] * len(output)

    cgroups(V1, v1("cpu", 100_000))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(4)
    result = rts.predict(
        torch.nn.Identity(), Pids(), inputs="x", postprocess=threads, batch_size=8, engine="local"
    )
    rows = result.to_pandas()
    assert (rows["pid"].nunique(), set(rows["predictions"]), torch.get_num_threads()) == (1, {1}, 4)


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/\n", {"memory.max": "max\n", "memory.stat": "anon 10\n"}, 8192),
        ("0::/job/step\n", {"job/memory.max": "5000\n", "job/memory.stat": "anon 1000\nfile 3000\n"}, 4000),
        (V1, {"memory/other/memory.limit_in_bytes": "900", "memory/other/memory.stat": "total_rss 200"}, 700),
    ],
)
def test_a_containers_limit_bounds_the_spare_memory(
    cgroups, tmp_path, monkeypatch, memberships, files, expected
):
    cgroups(memberships, files | {"meminfo": "MemTotal: 16 kB\nMemAvailable: 8 kB\n"})
    monkeypatch.setattr(cores, "_MEMORY", tmp_path / "meminfo")
    assert cores.spare_memory() == expected
