"""Running the sides of a whole job, each in a process of its own, and comparing what they have written."""

import compileall
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.harness import race
from devtools.loopback import ROOT

Run = Callable[[Path], None]  # It writes the folder that it is given.


def outputs(out: Path) -> np.ndarray:
    table = pq.read_table(out, columns=["key", "predictions"])
    names = [str(key).rpartition("/")[2].zfill(16) for key in table["key"].to_pylist()]
    assert len(set(names)) == len(names)
    column = table["predictions"].combine_chunks()
    lists = getattr(column, "storage", column)  # Ray's tensors are an extension type.
    return np.asarray(lists.flatten()).reshape(len(names), -1)[np.argsort(names)]


@functools.cache
def compile_the_package() -> None:
    """As pip has done for the peers. Under PYTHONDONTWRITEBYTECODE, each process would else do it again."""
    compileall.compile_dir(ROOT / "ray_torchsource", quiet=1)


def in_a_process(side: str, job: str, data: Path, out: Path, module: str = "benchmarks.sides") -> None:
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / ".venv" / "peers")])
    env = {**os.environ, "PYTHONPATH": path, "DO_NOT_TRACK": "1"}
    env["NUMBA_CACHE_DIR"] = str(out.with_name("numba"))  # Each run compiles its loops anew.
    done = subprocess.run(
        [sys.executable, "-m", module, side, job, data, out],
        env=env,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"{side} failed:\n{done.stderr[-3000:]}")


def timed_with_outputs(
    runs: Mapping[str, Run], scratch: Path, *, passes: int, warm: int = 0
) -> tuple[dict[str, float], list[tuple[str, np.ndarray]]]:
    """Each side's median seconds, and the side and the outputs of each run. Those are read afterwards."""
    compile_the_package()
    written = []

    def run(side: str) -> None:
        out = Path(tempfile.mkdtemp(dir=scratch)) / "out"
        written.append((side, out))
        runs[side](out)

    seconds = race({side: partial(run, side) for side in runs}, passes=passes, warm=warm)
    found = [(side, outputs(out)) for side, out in written]
    for _, out in written:
        shutil.rmtree(out.parent)
    return seconds, found


def check_near(side: str, found: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    """`tolerance` is a share of the largest output."""
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max(), err_msg=side)


def timed(
    runs: Mapping[str, Run], scratch: Path, *, passes: int, warm: int = 0, tolerance: float = 2e-3
) -> dict[str, float]:
    """Each side's median seconds. All must give the first one's outputs."""
    seconds, found = timed_with_outputs(runs, scratch, passes=passes, warm=warm)
    for side, rows in found:
        check_near(side, rows, found[0][1], tolerance)
    return seconds
