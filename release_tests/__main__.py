"""Runs the release jobs on one and on six hosts, and then the faults, beside an S3 server.

The hosts are namespaces of this machine, and reach nothing outside it. See docs/release-tests.md.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from devtools.loopback import ROOT
from release_tests import namespaces
from release_tests.steps import FAULTS, JOBS, NEED_HOSTS

_INTERRUPTED = 130


def parse_options() -> argparse.Namespace:
    names = [*JOBS, *FAULTS]
    parser = argparse.ArgumentParser(prog="python -m release_tests", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(names)}")
    parser.add_argument("--small", action="store_true", help="small sizes on two hosts, to check the jobs")
    parser.add_argument("--hosts", type=int, choices=range(1, 7), help="run on only this many worker hosts")
    parser.add_argument("--out", type=Path, default=ROOT / "out" / "release", help="the folder for the JSON")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"no job or fault is named {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    if options.hosts == 1 and set(options.names or names) & set(FAULTS):
        parser.error("a fault needs two hosts or more; with --hosts 1, name only jobs")
    options.names = [name for name in names if name in (options.names or names)]
    return options


def main() -> int:
    options = parse_options()
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "release_tests.driver", "--out", str(out)]
    host_counts = [1, 6]
    if options.small:
        command.append("--small")
        host_counts = [2]
    if options.hosts:
        host_counts = [options.hosts]
    command += [f"--nodes={count}" for count in host_counts]

    obstacle = namespaces.why_not_allowed()
    if obstacle is None:
        from devtools.stores import SEAWEEDFS  # Slow to import.

        if not SEAWEEDFS.exists():
            sys.exit(f"The S3 server {SEAWEEDFS} is missing. Install it with: make .venv/seaweedfs")
        command = namespaces.in_new_namespaces([*command, "--separate", *options.names])
    else:
        print(f"Namespaces are not allowed here ({obstacle}).", file=sys.stderr)
        print("So the jobs run on Ray nodes that share this machine's disk and network.", file=sys.stderr)
        if left_out := [name for name in options.names if name in NEED_HOSTS]:
            print(f"These need separate hosts, and do not run: {', '.join(left_out)}.", file=sys.stderr)
        if left_out == options.names:
            return 1
        command += [name for name in options.names if name not in NEED_HOSTS]
    try:
        return subprocess.call(command, cwd=ROOT, env={**os.environ, "RAY_ADDRESS": "local"})
    except KeyboardInterrupt:
        return _INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
