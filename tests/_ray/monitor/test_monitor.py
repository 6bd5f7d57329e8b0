import sys
import time

import pytest
import ray

from ray_torchsource import JobServer, Monitor
from ray_torchsource._ray.monitor.host import start_host
from ray_torchsource._ray.monitor.reads import Agree, ReadServer, Skip
from tests._ray.monitor.test_server import Divide, Divider


def test_one_actor_serves_all_copies_and_all_kinds_of_job_and_outlives_errors(cluster):
    @ray.remote(num_cpus=0)
    def work(monitor):
        reporter = monitor._reporter("read")
        reporter.send(5, {"getitem": 2.0}, key="block")
        reporter.flush()
        return monitor._read_client().ask(Skip("run", 3, 3, "bad", budget=1))

    monitor = Monitor()
    # It is pickled before it has an actor, first as a task's argument and then as Ray Train does it.
    assert ray.get(work.remote(monitor))
    assert ray.get(work.remote(ray.cloudpickle.loads(ray.cloudpickle.dumps(monitor))))
    report = monitor.report()
    assert (report.rows, report.seconds["waiting"], report.skipped, monitor.skipped) == (5, 4.0, [3], [3])

    client = ray.cloudpickle.loads(ray.cloudpickle.dumps(monitor.host(Divider())))
    with pytest.raises(ZeroDivisionError):
        client.ask(Divide(0))
    with pytest.raises(TypeError, match="no callback for a message of type str"):
        client.ask("hello")
    assert client.ask(Divide(3)) == 4
    assert client._actor == monitor._read_client()._actor
    ray.kill(client._actor)


def test_the_actor_is_light_and_ends_with_its_last_client(cluster):
    import psutil

    def describe(_):
        import os

        return os.getpid(), {"torch", "ray.data"} & set(sys.modules)

    probe = JobServer()
    probe.register(str, describe)
    host = start_host(read=ReadServer(), probe=probe)
    pid, heavy = host.client("probe").ask("describe")
    assert heavy == set()
    client = host.client("read")
    del host
    assert client.ask(Agree("run", 0, "first")) == "first"
    del client
    while psutil.pid_exists(pid):
        time.sleep(0.05)


def test_only_a_server_can_be_hosted():
    with pytest.raises(TypeError, match="instance of a JobServer subclass"):
        Monitor().host(Divider)
