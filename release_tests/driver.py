"""Starts the cluster and runs the steps on it. `python -m release_tests` runs this, as the head."""

import argparse
import faulthandler
import json
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from devtools.loopback import confine
from release_tests.namespaces import Host, become_head
from release_tests.steps import FAULTS, JOBS, NEED_A_STORE
from release_tests.summary import Result, has_missed, summarise, table

if TYPE_CHECKING:
    from devtools.s3 import S3
    from release_tests.cluster import Cluster

STEP_SECONDS = 600


def begin_step(what: str) -> None:
    """If this step hangs, the driver prints each thread's stack and ends, and the hosts end with it."""
    print(f"== {what}", file=sys.stderr, flush=True)
    faulthandler.dump_traceback_later(STEP_SECONDS, exit=True)


def run_step(name: str, nodes: int, options: argparse.Namespace, s3: "S3", hosts: "Cluster | None") -> Result:
    sizes = {**JOBS, **FAULTS}[name]
    arguments = sizes.full.split()
    if options.small:
        arguments = sizes.small.split()
    arguments += ["--out", str(options.out / f"{name}-{nodes}.json")]
    if name in NEED_A_STORE:
        arguments += ["--uri", s3.uri("release")]
    if name in FAULTS:
        faults = import_module("release_tests.faults")
        return faults.run(name, faults.FLAGS.parse_args(arguments), hosts)
    job = import_module(f"release_tests.{name}")
    if name == "ranks":
        return job.run(job.FLAGS.parse_args(arguments), hosts)
    return job.run(job.FLAGS.parse_args(arguments))


def run_steps(
    options: argparse.Namespace, resize: Callable[[int], object], s3: "S3", hosts: "Cluster | None" = None
) -> int:
    """Runs each step, also after one has failed, and prints the figures. Returns the exit code."""
    results = []
    failed = []
    for nodes in options.nodes:
        for name in options.names:
            if (name == "ceilings" or name in FAULTS) and nodes != options.nodes[-1]:
                continue
            begin_step(f"{name} on {nodes} node(s)")
            resize(nodes)
            try:
                results.append(run_step(name, nodes, options, s3, hosts))
            except Exception:
                traceback.print_exc()
                failed.append(f"{name} on {nodes} node(s)")
    summary = {**summarise(results), "failed": failed}
    (options.out / "summary.json").write_text(json.dumps(summary, indent=2))
    print(table(summary), flush=True)
    if failed:
        print(f"\nFailed: {'; '.join(failed)}.", flush=True)
    return int(bool(failed) or has_missed(summary))


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="+")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--separate", action="store_true", help="this runs in new namespaces")
    parser.add_argument("--nodes", type=int, action="append", required=True)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    begin_step("starting the cluster")
    if options.separate:
        become_head(kept=[options.out])
    confine()

    # These import Ray and boto3, which must come after confine().
    if options.separate:
        from devtools.stores import seaweedfs
        from release_tests.cluster import STORE_NUMBER, Cluster

        store = Host("store", STORE_NUMBER)
        with seaweedfs(store.address, store.launcher()) as s3:
            cluster = Cluster(s3)
            return run_steps(options, cluster.resize, s3, cluster)

    from devtools.s3 import s3_server
    from release_tests.local_cluster import local_cluster

    with s3_server() as s3, local_cluster() as grow:
        return run_steps(options, grow, s3)


if __name__ == "__main__":
    sys.exit(main())
