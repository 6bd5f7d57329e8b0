"""Runs `predict` into the store while something goes wrong, and checks every row.

Each fault strikes once every host has rows in the folder. The figure is the longest time after it in
which the folder got no new row. A job saves rows every 20 s, so a fault that costs nothing shows that.
"""

import argparse
import itertools
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow.fs

import ray_torchsource as rts
from devtools.proxy import proxy_to
from devtools.s3 import S3
from release_tests import job, scoring
from release_tests.cluster import Cluster
from release_tests.namespaces import HEAD
from release_tests.workload import Numbers, WaitingModel, load_number

FLAGS = scoring.FLAGS
_POLL_SECONDS = 1.0
_REFUSING_SECONDS = 30  # Longer than a job's lock on a store lasts without renewal.


def host_killed(options: argparse.Namespace, cluster: Cluster) -> job.Result:
    """Every program of one host is killed, and its objects are lost."""
    victim = cluster.hosts[0]
    figures = _score(options, cluster, victim.kill)
    cluster.remove(victim)
    return figures


def link_down(options: argparse.Namespace, cluster: Cluster) -> job.Result:
    """One host goes silent. Its peers get no reset, so only their timeouts tell them."""
    victim = cluster.hosts[0]
    figures = _score(options, cluster, victim.cut_link)
    # Rows from before the fault may be saved after it, and must not make the pause look shorter.
    figures["longest_pause_seconds"] = figures["pause_ends_after_seconds"]
    cluster.remove(victim)
    return figures


def late_host(options: argparse.Namespace, cluster: Cluster) -> job.Result:
    """The last host joins while the job runs, and must get some of the work."""
    cluster.resize(len(cluster.hosts) - 1)
    figures = _score(options, cluster, lambda: cluster.add(1))
    late = cluster.hosts[-1].name
    if late not in figures["rows_by_host"]:
        raise AssertionError(f"{late} joined late and scored no row: {figures}.")
    return figures


def store_throttles(options: argparse.Namespace, cluster: Cluster) -> job.Result:
    """The store of the samples and the rows answers 503: to everything for a while, then to a tenth."""
    rows = options.rows * len(cluster.hosts)
    folder = f"throttled-{uuid.uuid4().hex}"
    _upload_numbers(cluster.s3.uri(f"{folder}/samples"), rows)
    with proxy_to(cluster.s3.endpoint, host=HEAD) as proxy:
        throttled = S3(proxy.endpoint)

        def throttle() -> None:
            requests = itertools.count()
            proxy.refuse_for(_REFUSING_SECONDS)
            proxy.refuses = lambda request: next(requests) % 10 == 0

        def predict() -> None:
            files = rts.Files(throttled.uri(f"{folder}/samples"), load=load_number)
            rts.predict(_model(options), files, throttled.uri(f"{folder}/rows"))

        figures = _run_with_fault(predict, throttle, cluster.s3.uri(f"{folder}/rows"), rows, cluster)
    if not proxy.refused:
        raise AssertionError("The store refused no request.")
    return {**figures, "requests": len(proxy.requests), "refused_requests": proxy.refused}


def run(name: str, options: argparse.Namespace, cluster: Cluster) -> job.Result:
    hosts = len(cluster.hosts)
    figures = globals()[name](options, cluster)
    return job.publish(name, {**figures, "nodes": hosts}, options.out, [scoring.WAITS])


def _score(options: argparse.Namespace, cluster: Cluster, strike: Callable[[], object]) -> job.Result:
    rows = options.rows * len(cluster.hosts)
    out = scoring.new_folder(options.uri, "fault")
    # Reading is as slow as scoring, so the fault meets a running task as well as an actor.
    numbers = Numbers(rows, options.model_milliseconds / 1000)
    predict = partial(rts.predict, _model(options), numbers, out)
    return _run_with_fault(predict, strike, out, rows, cluster)


def _model(options: argparse.Namespace) -> WaitingModel:
    return WaitingModel(options.model_milliseconds / 1000)


def _upload_numbers(uri: str, count: int) -> None:
    """A file for each number, which is both its name and its content."""
    filesystem, folder = pyarrow.fs.FileSystem.from_uri(uri)

    def upload(number: int) -> None:
        with filesystem.open_output_stream(f"{folder}/{number}") as file:
            file.write(str(number).encode())

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(upload, range(count)))


def _run_with_fault(
    predict: Callable[[], object], strike: Callable[[], object], out: str, rows: int, cluster: Cluster
) -> job.Result:
    names = {host.name for host in cluster.hosts}
    has_ended = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(_strike_and_watch, out, names, strike, has_ended)
        started = time.time()
        try:
            predict()
        finally:
            has_ended.set()
    ended = time.time()
    moments = watching.result()
    scored = scoring.checked(out, rows)
    if not moments or scored.times[-1] < moments[0]:
        raise AssertionError(f"The job was done before the fault, so raise --rows: {scored.rows_by_host}.")
    pauses = np.diff([*moments, ended])
    return {
        "rows": rows,
        "seconds": ended - started,
        "fault_after_seconds": moments[0] - started,
        "longest_pause_seconds": float(pauses.max()),
        "pause_ends_after_seconds": float(pauses[: pauses.argmax() + 1].sum()),
        "rows_by_host": scored.rows_by_host,
    }


def _strike_and_watch(
    out: str, hosts: set[str], strike: Callable[[], object], has_ended: threading.Event
) -> list[float]:
    """The time of the fault, and then each time that the folder was seen to have grown."""
    while not hosts <= _hosts_with_rows(out):
        if has_ended.wait(_POLL_SECONDS):
            return []
    moments = [time.time()]
    rows = rts.Result.from_folder(out).rows
    strike()
    while not has_ended.wait(_POLL_SECONDS):
        rows_before = rows
        rows = rts.Result.from_folder(out).rows
        if rows > rows_before:
            moments.append(time.time())
    return moments


def _hosts_with_rows(out: str) -> set[str]:
    with suppress(FileNotFoundError, ValueError):  # The job has yet to make its folder.
        result = rts.Result.from_folder(out)
        if result.rows:
            return {origin.split()[0] for origin in result.to_arrow()["origin"].to_pylist()}
    return set()
