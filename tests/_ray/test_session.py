import os
import re
import subprocess
import sys

import pytest
import ray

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
def test_our_own_ray_is_new_and_local_with_one_hash_seed_and_no_dashboard(monkeypatch, given, address):
    seen = {}
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(
        ray, "init", lambda to, **kw: seen.update(kw, to=to, seed=os.environ["PYTHONHASHSEED"])
    )
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.setenv("RAY_ADDRESS", given or "")
    assert ensure_ray()
    assert (seen["to"], seen["include_dashboard"], seen["seed"]) == (address, False, "0")
    assert "PYTHONHASHSEED" not in os.environ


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
def test_a_good_job_is_quiet_and_never_joins_the_last_cluster():
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    script = f"import ray._private.utils as u; u.read_ray_address = lambda *_: '127.0.0.1:9'\n{JOB}"
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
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


def test_our_own_head_lets_work_overlap_its_start_and_leaves_no_process():
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    done = subprocess.run([sys.executable, "-c", OWN_HEAD], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
