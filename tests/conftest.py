import gc
import os
import tempfile
import time

import pytest

from devtools.loopback import ROOT, confine

# The tests kill workers and count CPUs, so they never join a cluster that is already running.
os.environ["RAY_ADDRESS"] = "local"
# Set here, so that Ray's workers inherit it. The folder is removed at exit.
_CACHE = tempfile.TemporaryDirectory(prefix="rts-cache-")
os.environ["RAY_TORCHSOURCE_CACHE"] = _CACHE.name
confine()
os.environ["PYTHONPATH"] += os.pathsep + str(ROOT / "tests" / "startup")
# By default torch's idle threads spin, and take the core from the other tests' processes.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_configure():
    try:
        from hypothesis import HealthCheck, settings
    except ImportError:  # A GPU machine needs only torch and pytest to run the GPU tests.
        return
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=50,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hides the imported modules from the garbage collector, which would take half a second for each pass."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from ray_torchsource._core.device import gpu_type

        if gpu_type() is None:
            pytest.skip("needs a GPU")
    for marker in item.iter_markers("model"):
        from devtools.models import missing_files

        if missing := missing_files(name := marker.args[0]):
            pytest.skip(f"{name} lacks {missing}; run python -m devtools.models --release")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """`make test` runs two processes, and only one of them holds a cluster.

    The loader's tests are a third group, which evens the two out.
    """
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if on_ray := "_ray" in item.fixturenames or parameters.get("engine") == "ray":
            item.add_marker("cluster")
            if item.get_closest_marker("release_on_ray"):
                item.add_marker("release")
        if config.pluginmanager.hasplugin("xdist"):
            without_ray = "loader" if "_loader" in item.path.parts else "no_ray"
            item.add_marker(pytest.mark.xdist_group("ray" if on_ray else without_ray))


@pytest.fixture(autouse=True)
def _no_line_from_an_earlier_test():
    """A request that was read ahead may outlive its test's server, and would log its wait in a later test."""
    from ray_torchsource._core import retries

    retries._last_line[0] = time.time()


@pytest.fixture(scope="session")
def _ray():
    import ray

    import ray_torchsource._ray.session  # noqa: F401 (it protects the driver from its forks)

    # Each new worker spends seconds importing torch, so idle ones are kept, at normal priority.
    ray.init(
        num_cpus=4,
        num_gpus=2,
        include_dashboard=False,
        object_store_memory=2 * 2**30,
        _system_config={"kill_idle_workers_interval_ms": 0, "worker_niceness": 0},
    )
    ray.data.DataContext.get_current().enable_progress_bars = False
    yield ray
    ray.shutdown()


@pytest.fixture
def cluster(_ray):
    """The one Ray that all tests share: 4 logical CPUs and 2 logical GPUs."""
    yield _ray
    # Actors that only a reference cycle keeps alive would hold CPUs that the next test needs.
    gc.collect()


@pytest.fixture
def freeze_again():
    """For a test that unfreezes what `pytest_collection` has frozen."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def no_workers(monkeypatch):
    """A local job then fetches in this process by default. Its forks are most of a small job's time."""
    monkeypatch.setattr("ray_torchsource._jobs.local.engine._MOST_WORKERS", 0)


@pytest.fixture(scope="session")
def s3():
    """An S3 server on loopback; `s3.uri(key)` names an object in it."""
    from devtools.s3 import s3_server

    with s3_server() as server:
        yield server


@pytest.fixture
def bucket(s3):
    """An empty folder on the S3 server; `bucket.uri(name)` names an object in it, through `bucket.proxy`."""
    from uuid import uuid4

    from devtools.proxy import proxy_to
    from tests.bucket import Bucket

    with proxy_to(s3.endpoint) as proxy:
        yield Bucket(s3, proxy, uuid4().hex)


@pytest.fixture(params=["local", "ray"])
def engine(request):
    if request.param == "ray":
        request.getfixturevalue("cluster")
    return request.param


@pytest.fixture
def web(monkeypatch):
    """An HTTP server on loopback; `web.url(name)` serves `web.files[name]`. Retries do not pause."""
    from devtools.web import web_server

    monkeypatch.setattr("ray_torchsource._datasets.files.web.PAUSES", (0, 0))
    with web_server() as server:
        yield server
