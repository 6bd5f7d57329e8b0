"""Jobs and remote workers on three simulated nodes, of which one may be removed. Each test has its own."""

import os
import subprocess
import sys
import time
from itertools import islice

import pytest
import torch

import ray_torchsource as rts
from devtools.loopback import ROOT

pytestmark = pytest.mark.release


class Slow:
    def __len__(self):
        return 3000

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.full((2,), float(index))


def job(cluster, out):
    import threading
    from pathlib import Path

    from tests._jobs.data import column, linear

    def remove():
        while not list(Path(out).glob("part-*")):
            time.sleep(0.1)
        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)

    (removal := threading.Thread(target=remove)).start()
    result = rts.predict(linear(), Slow, out, device="cpu")
    assert not removal.is_alive() and column(result) == {n: [3.0 * n] for n in range(3000)}


class EndsOnceHalfIsStored(Slow):
    def __init__(self, out):
        self.out = out

    def __getitem__(self, index):
        deadline = time.monotonic() + 120
        while index == len(self) - 20 and rts.Result.from_folder(self.out).rows < len(self) // 2:
            assert time.monotonic() < deadline, "No rows are stored while the input lasts."
            time.sleep(1)
        return super().__getitem__(index)


class HoldsOneBatch(torch.nn.Module):
    """Notes the node that has got sample 500, and waits there to be killed."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def forward(self, x):
        import ray

        if 500 in x and not os.path.islink(self.note):
            os.symlink(ray.get_runtime_context().get_node_id(), self.note)
            time.sleep(1000)
        return x.sum(dim=1)


def job_on_gpus(cluster, out):
    """The lost actor's calls run again, though the others hold every GPU that is left."""
    import threading

    from ray_torchsource._ray.compat import feeding
    from tests._jobs.data import column

    feeding.IDLE_POOL_SECONDS = 1000  # So that no actor ends for being idle.
    note = f"{out}-node"

    def remove():
        while not os.path.islink(note):
            time.sleep(0.1)
        (node,) = [node for node in cluster.worker_nodes if node.node_id == os.readlink(note)]
        cluster.remove_node(node, allow_graceful=False)

    threading.Thread(target=remove).start()
    result = rts.predict(HoldsOneBatch(note), EndsOnceHalfIsStored(out), out, retries=0)
    assert len(cluster.worker_nodes) == 2
    assert column(result) == {n: 2.0 * n for n in range(3000)}


def training(cluster, _):
    from examples.train_with_remote_workers import make_loader, train

    def remove(step):
        if step == 10 and len(cluster.worker_nodes) == 3:
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)

    expected, remote = train(local := make_loader(num_workers=2)), make_loader(remote_workers=3)
    torch.testing.assert_close(
        train(remote, after_step=remove).state_dict(), expected.state_dict(), rtol=0, atol=0
    )
    assert len(cluster.worker_nodes) == 2
    for first, second in (local, remote), (remote, local):
        list(islice(rest := iter(first), 5))
        second.load_state_dict(first.state_dict())
        torch.testing.assert_close(list(second), list(rest), rtol=0, atol=0)


def killed_trainer(cluster, _):
    import ray

    script = (
        "from examples.train_with_remote_workers import *\n"
        "train(make_loader(3), after_step=lambda _: os.kill(os.getpid(), 9))"
    )
    assert (
        subprocess.run(
            [sys.executable, "-c", script], env={**os.environ, "RAY_ADDRESS": cluster.address}
        ).returncode
        == -9
    )
    deadline = time.monotonic() + 60
    while ray.available_resources().get("CPU") != 3:
        assert time.monotonic() < deadline
        time.sleep(0.5)


def launchers(cluster, _):
    from ray.train import ScalingConfig

    from examples.train_with_remote_workers import make_loader, train

    env = {**os.environ, "RAY_ADDRESS": cluster.address}
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --local-addr=127.0.0.1 --rdzv-backend=c10d"
    torchrun += " --rdzv-endpoint=127.0.0.1:0 --rdzv-conf=is_host=1 -m examples.train_with_remote_workers 1"
    assert (
        subprocess.check_output([sys.executable, *torchrun.split()], env=env, text=True).count("epoch 1:")
        == 2
    )
    rts.TorchTrainer(lambda: bool(train(make_loader(2))), scaling_config=ScalingConfig(num_workers=1)).fit()

    from tests._loader.trainer import fit

    local, remote = (
        fit(
            rts.setup_dataloader(
                torch.utils.data.DataLoader(range(20), 4, shuffle=True), seed=0, remote_workers=n
            )
        )
        for n in (None, 1)
    )
    assert local == remote


def on_three_nodes(name, out):
    from release_tests.local_cluster import local_cluster

    with local_cluster(missed_health_checks=10) as grow:
        globals()[name](grow(3), out)


@pytest.mark.parametrize("name", ["job", "job_on_gpus", "training", "killed_trainer", "launchers"])
def test_on_three_nodes(name, tmp_path):
    script = f"from tests.test_on_nodes import *; on_three_nodes({name!r}, {str(tmp_path / 'out')!r})"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
