"""Runs the release jobs on 1 and on 6 Ray nodes of this machine, with an S3 server on loopback."""

import argparse
import json
import os
import sys
from importlib import import_module
from pathlib import Path

from devtools.loopback import ROOT, confine
from release_tests.summary import Result, missed, summarise, table

FULL = {
    # Long enough that the fraction of a second which any pass costs is small on six nodes too.
    "waiting": "--rows 4800 --passes 3",
    "tensors": "--rows 1200 --passes 2",
    "images": "--rows 480 --objects 96 --passes 2",
    "prediction": "--rows 3200 --passes 1 --milliseconds 0 --model-milliseconds 20",
    "feeding": "--rows 400 --passes 3",
    "ceilings": "--rows 2000000 --image-rows 2000 --blocks 1000 --passes 2",
}
SMALL = {
    "waiting": "--rows 30 --passes 1",
    "tensors": "--rows 50 --passes 1",
    "images": "--rows 20 --objects 8 --passes 1",
    "prediction": "--rows 150 --passes 1",
    "feeding": "--rows 20 --passes 1",
    "ceilings": "--rows 1000 --image-rows 20 --blocks 20 --passes 1",
}


def run_jobs(jobs: dict[str, str], node_counts: list[int], out: Path) -> list[Result]:
    # These import Ray and boto3, which must come after confine().
    from devtools.s3 import s3_server
    from release_tests.local_cluster import local_cluster

    results = []
    with s3_server() as s3, local_cluster() as grow:
        for nodes in node_counts:
            grow(nodes)
            for name, sizes in jobs.items():
                if name == "ceilings" and nodes != node_counts[-1]:
                    continue
                print(f"Running {name} on {nodes} node(s)", file=sys.stderr, flush=True)
                arguments = [*sizes.split(), "--out", str(out / f"{name}-{nodes}.json")]
                arguments += ["--uri", s3.uri("release")] if name == "images" else []
                job = import_module(f"release_tests.{name}")
                results.append(job.run(job.FLAGS.parse_args(arguments)))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m release_tests", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of: {', '.join(FULL)}")
    parser.add_argument("--small", action="store_true", help="tiny sizes on two nodes, to check the jobs")
    parser.add_argument("--out", type=Path, default=ROOT / "out" / "release", help="the folder for the JSON")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(FULL):
        parser.error(f"no job is named {', '.join(sorted(unknown))}; choose from {', '.join(FULL)}")
    os.environ["RAY_ADDRESS"] = "local"
    confine()
    sizes, node_counts = (SMALL, [2]) if options.small else (FULL, [1, 6])
    options.out.mkdir(parents=True, exist_ok=True)
    summary = summarise(
        run_jobs({name: sizes[name] for name in options.jobs or sizes}, node_counts, options.out)
    )
    (options.out / "summary.json").write_text(json.dumps(summary, indent=2))
    print(table(summary))
    return int(any(map(missed, summary["scaling"].values())))


if __name__ == "__main__":
    sys.exit(main())
