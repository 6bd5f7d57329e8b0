"""`python -m benchmarks [SUITE ...]` prints a table per suite."""

import argparse
import importlib
import subprocess
import sys

from benchmarks.harness import Row
from devtools.loopback import confine

# Each is a module here with `run(quick: bool) -> Iterable[Row]`.
SUITES = [
    "jobs",
    "interfaces",
    "models",
    "expanding",
    "updating",
    "tar_shards",
    "stores",
    "reading",
    "streams",
    "predicting",
    "writing",
    "gpu",
    "tokens",
    "object_store",
    "packing",
    "loader",
    "loader_kinds",
    "feeding",
    "parquet",
    "monitoring",
]


def line(row: Row) -> str:
    target = "" if row.target is None else f"{'at most ' * row.at_most}{row.target:g}{row.unit}"
    figure = f"{row.value:,.0f}" if row.value >= 100 else f"{row.value:.3g}"
    return f"| {row.workload} | {figure}{row.unit} | {target}{', **missed**' * row.missed} | {row.detail} |"


def run(suite: str, quick: bool) -> None:
    confine()
    print(f"\n### {suite}\n\n| workload | measured | target | detail |\n|---|---|---|---|")
    for row in importlib.import_module(f"benchmarks.{suite}").run(quick):
        print(line(row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of: {', '.join(SUITES)}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that the suites run")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}; choose from {', '.join(SUITES)}")
    if len(options.suites) == 1:
        return run(options.suites[0], options.quick)
    # A process per suite, so that none inherits another's Ray, threads or memory.
    for suite in options.suites or SUITES:
        subprocess.run([sys.executable, "-m", "benchmarks", suite, *["--quick"] * options.quick], check=True)


if __name__ == "__main__":
    main()
