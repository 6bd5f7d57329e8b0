import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import ray

import ray_torchsource as rts
from ray_torchsource._ray import session
from ray_torchsource._ray.session import ensure_ray

JOB = """
import ray, torch
import ray_torchsource as rts

source = rts.TorchDatasource(lambda: list({float(hash(str(i)) % 1000) + i * 1000 for i in range(500)}))
predictor = rts.BatchPredictor(rts.TorchCheckpoint.from_model(torch.nn.Identity()))
for least in None, 1:
    scores = predictor.predict(ray.data.read_datasource(source), min_scoring_workers=least)
    print(len({row["predictions"] for row in scores.take_all()}))
"""


@pytest.mark.parametrize(("given", "address"), [(None, "local"), ("127.0.0.1:6379", "127.0.0.1:6379")])
def test_our_own_ray_is_new_and_local_with_one_hash_seed_and_no_dashboard(
    monkeypatch, tmp_path, given, address
):
    seen = {}
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr(session, "announce_driver", lambda: None)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(
        ray, "init", lambda to, **kw: seen.update(kw, to=to, seed=os.environ["PYTHONHASHSEED"])
    )
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.setenv("RAY_ADDRESS", given or "")
    assert ensure_ray()
    assert (seen["to"], seen["include_dashboard"], seen["seed"]) == (address, False, "0")
    assert "PYTHONHASHSEED" not in os.environ


@pytest.mark.parametrize("is_connected", [False, True])
def test_ray_client_is_refused_with_the_way_to_submit_a_script(monkeypatch, is_connected):
    monkeypatch.setattr(ray, "is_initialized", lambda: is_connected)
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("It tried to connect."))
    monkeypatch.setattr(ray.util.client.ray, "is_connected", lambda: is_connected, raising=False)
    monkeypatch.setenv("RAY_ADDRESS", "" if is_connected else "ray://127.0.0.1:10001")
    for call in rts.from_torch, rts.TorchDatasource, lambda data: rts.predict(abs, data):
        with pytest.raises(ValueError, match=r"must run on a node of the Ray cluster.*ray job submit"):
            call([1.0, 2.0])


@pytest.fixture
def environment(monkeypatch):
    """For a script with no RAY_ADDRESS, to which no cluster of this machine shows."""
    with tempfile.TemporaryDirectory(prefix="rts-") as folder:  # A socket's path must be short.
        monkeypatch.delenv("RAY_ADDRESS")
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield dict(os.environ)


ON_THE_HEAD = """
import sys
from pathlib import Path
import pytest, ray, torch
import ray_torchsource as rts

sys.path.append("code")
from mine.data import Scaled, halved

data = ray.data.read_datasource(rts.TorchDatasource(Scaled))
assert ray.cluster_resources()["started_by_hand"] == 1
assert [row["x"] for row in data.iter_rows()] == [0, 10, 20, 30]
for source in Scaled(), data:
    result = rts.predict(halved, source, inputs="x")
    assert result.to_arrow()["predictions"].to_pylist() == [0, 5, 10, 15]
loader = rts.setup_dataloader(torch.utils.data.DataLoader(Scaled(), 4), remote_workers=1)
assert [batch["x"].tolist() for batch in loader] == [[0, 10, 20, 30]]
del loader

class Files:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"x": float(Path(f"files/{index}.txt").read_text())}

calls = [
    lambda: rts.predict(halved, Files(), max_errors=10),
    lambda: rts.from_torch(Files(), max_errors=10).take_all(),
    lambda: rts.predict(halved, lambda: [Files()[0]]),
]
for call in calls:
    with pytest.raises(FileNotFoundError, match=r"Only the driver has 'files/.*the node .*engine=.local."):
        call()
Path("files/2.txt").unlink()
root = Path.cwd()
Files.__getitem__ = lambda _, index: {"x": float((root / f"files/{index}.txt").read_text())}
assert list(rts.predict(halved, Files(), inputs="x", max_errors=1).failed) == [2]
"""
ONLY_THE_DRIVERS = {
    "code/mine/__init__.py": "",
    "code/mine/scale.py": "SCALE = 10.0",
    "code/mine/data.py": """
class Scaled:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        from mine.scale import SCALE
        return {"x": SCALE * index}

def halved(batch):
    return (batch["x"] if isinstance(batch, dict) else batch) / 2
""",
    **{f"files/{index}.txt": str(index) for index in range(4)},
}


@pytest.mark.release
def test_the_driver_pings_its_workers_each_minute_unless_the_user_has_chosen():
    script = (
        "import os, ray; from ray_torchsource._ray.session import ensure_ray; ensure_ray();"
        "print(ray._config.grpc_client_keepalive_time_ms(), ray._config.grpc_client_keepalive_timeout_ms(),"
        "'RAY_grpc_client_keepalive_time_ms' in os.environ)"
    )
    environment = {**os.environ, "RAY_ADDRESS": "local", "RAY_grpc_client_keepalive_timeout_ms": "45000"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["60000", "45000", "False"], done.stderr


@pytest.mark.release
def test_a_script_joins_the_cluster_of_ray_start_whose_workers_lack_its_modules_and_files(
    environment, tmp_path
):
    for name, text in ONLY_THE_DRIVERS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", "--port=0"]
    start += ["--num-cpus=2", "--include-dashboard=false", '--resources={"started_by_hand": 1}']
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    with subprocess.Popen(start, env=environment, cwd=environment["RAY_TMPDIR"]) as head:
        try:
            while not Path(environment["RAY_TMPDIR"], "ray/ray_current_cluster").exists():
                assert head.poll() is None
                time.sleep(0.1)
            script = [sys.executable, "-c", ON_THE_HEAD]
            done = subprocess.run(script, env=environment, cwd=tmp_path, capture_output=True, text=True)
        finally:
            head.terminate()
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.release
def test_a_good_job_is_quiet_and_never_joins_a_cluster_that_has_ended(environment):
    note = Path(environment["RAY_TMPDIR"], "ray/ray_current_cluster")
    note.parent.mkdir()
    note.write_text("127.0.0.1:9")
    done = subprocess.run([sys.executable, "-c", JOB], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["500", "500"], done.stderr
    assert not re.findall(r".*(?:ERROR|WARNING|\d E \d|dashboard at).*", done.stderr)


OWN_HEAD = """
import psutil, ray
from ray._private.node import Node
from ray_torchsource._ray.session import ensure_ray

methods, calls = dict(vars(Node)), []
ensure_ray(meanwhile=lambda: calls.append(ray.is_initialized()))
started = psutil.Process().children()
assert calls == [False] and dict(vars(Node)) == methods
assert not [process for process in started if "dashboard.py" in " ".join(process.cmdline())]
assert [process.nice() for process in started if "/monitor.py" in " ".join(process.cmdline())] == [19]
assert ray.get(ray.remote(lambda: 7).remote()) == 7
ray.shutdown()
assert started and not psutil.wait_procs(started, timeout=30)[1]
"""


def test_our_own_head_lets_work_overlap_its_start_and_leaves_no_process(environment):
    done = subprocess.run([sys.executable, "-c", OWN_HEAD], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
