"""`ParquetDataset` against Petastorm's `make_reader`, row by row, on the same Petastorm stores.

Each pass opens the store and reads all of it, unshuffled. Petastorm runs in a process that stays
alive, so its imports are not timed. It is tried without a pool and with a thread per core, and the
faster counts. Both sides must give the same count and checksum.

Petastorm needs an old PyArrow, so it has an environment of its own under out/. The suite makes that
when it is missing, which needs the network; `python -m benchmarks.parquet` makes it beforehand.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import getitem
from pathlib import Path
from typing import Any

from benchmarks.harness import Row, race
from benchmarks.parquet_peer import SIDE, checksum
from devtools.loopback import ROOT
from ray_torchsource import ParquetDataset

ENVIRONMENT = ROOT / "out" / "petastorm-venv"
REQUIREMENTS = [
    "petastorm==0.13.1",
    "pyarrow==14.0.2",
    "numpy==1.26.4",
    "pandas==2.1.4",
    "opencv-python-headless==4.10.0.84",
    "pyspark==3.5.10",
    "setuptools<80",
]
# kind: (description, rows, rows in a row group)
STORES = {
    "scalars": ("9 scalars", 60_000, 10_000),
    "arrays": ("a 32 x 32 float32 array", 12_000, 1_000),
    "png": (f"a {SIDE} x {SIDE} PNG", 1_200, 100),
    "jpeg": (f"a {SIDE} x {SIDE} JPEG", 3_000, 250),
}


def prepare() -> Path:
    """Returns the Python of Petastorm's environment."""
    python, installed = ENVIRONMENT / "bin" / "python", ENVIRONMENT / "installed.json"
    if not installed.exists() or json.loads(installed.read_text()) != REQUIREMENTS:
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS], check=True)
        installed.write_text(json.dumps(REQUIREMENTS))
    return python


@contextmanager
def petastorm() -> Iterator[Callable[..., Any]]:
    command = [str(prepare()), "-W", "ignore", "-m", "benchmarks.parquet_peer"]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def ask(*request: Any) -> Any:
            print(json.dumps(request), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        yield ask


def read(kind: str, folder: str) -> list[int]:
    return checksum(kind, ParquetDataset(folder), getitem)


def run(quick: bool) -> Iterator[Row]:
    cores = len(os.sched_getaffinity(0))
    with petastorm() as ask:
        for kind, (description, rows, group_rows) in STORES.items():
            if quick:
                rows, group_rows = rows // 50, group_rows // 10
            with tempfile.TemporaryDirectory() as folder:
                ask("write", kind, folder, rows, group_rows)
                sides = {
                    "ours": partial(read, kind, folder),
                    "no pool": partial(ask, "read", kind, folder, "dummy", 1),
                    f"{cores} threads": partial(ask, "read", kind, folder, "thread", cores),
                }
                seconds = race(sides, passes=1 if quick else 3)
            ours = seconds.pop("ours")
            best = min(seconds, key=seconds.__getitem__)
            yield Row(
                f"ParquetDataset against Petastorm, rows of {description}",
                seconds[best] / ours,
                target=2,
                detail=f"{rows / ours:,.0f} rows/s against {rows / seconds[best]:,.0f} ({best})",
            )


if __name__ == "__main__":
    print(prepare())
