"""Whole jobs, from the start of a process to Parquet on disk. benchmarks/sides.py has each side's program.

The photos are JPEGs of 500 x 375, resized to 256 and cropped to 224. The texts are docstrings of Python's
standard library, cut at 256 tokens. Daft and SPDL resize in ways of their own, so their outputs need only
be near. `make bench` installs the peers in .venv/peers. SPDL also needs FFmpeg's libraries.
"""

import ast
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks import sides
from benchmarks.harness import Row, race
from benchmarks.workloads import write_jpegs
from devtools.loopback import ROOT

NAMES = {
    "loop": "the DataLoader loop",
    "text_loop": "the DataLoader loop",
    "daft": "Daft",
    "spdl": "SPDL",
    "ray_data": "Ray Data",
    "sentence_transformers": "sentence-transformers",
}
_OWN_RESIZE = ("daft", "spdl")


def outputs(out: Path) -> np.ndarray:
    table = pq.read_table(out, columns=["key", "predictions"])
    names = [str(key).rpartition("/")[2].zfill(16) for key in table["key"].to_pylist()]
    assert len(set(names)) == len(names)
    return np.asarray(table["predictions"].combine_chunks().flatten()).reshape(len(names), -1)[
        np.argsort(names)
    ]


def in_a_process(side: str, job: str, data: Path, out: Path, module: str = "benchmarks.sides") -> None:
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / ".venv" / "peers")])
    env = {**os.environ, "PYTHONPATH": path, "DO_NOT_TRACK": "1"}
    done = subprocess.run(
        [sys.executable, "-m", module, side, job, data, out],
        env=env,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"{side} failed:\n{done.stderr[-3000:]}")


def timed(
    runs: dict, scratch: Path, *, passes: int, warm: int = 0, tolerance: float = 2e-3
) -> dict[str, float]:
    """Each of `runs` takes a folder to write. The outputs are compared outside the timing."""
    written = []

    def run(side):
        written.append((side, out := Path(tempfile.mkdtemp(dir=scratch)) / "out"))
        runs[side](out)

    seconds = race({side: partial(run, side) for side in runs}, passes=passes, warm=warm)
    expected = outputs(written[0][1])
    for side, out in written:
        most = (0.05 if side in _OWN_RESIZE else tolerance) * np.abs(expected).max()
        np.testing.assert_allclose(outputs(out), expected, rtol=0, atol=most, err_msg=side)
        shutil.rmtree(out)
    return seconds


def compare(title: str, job: str, data: Path, targets: dict, passes: int) -> Iterable[Row]:
    """`targets` is by (our side, peer)."""
    names = dict.fromkeys(side for pair in targets for side in pair)
    seconds = timed(
        {side: partial(in_a_process, side, job, data) for side in names}, data.parent, passes=passes
    )
    for (ours, peer), target in targets.items():
        how = {"ours_on_ray": ", on Ray", "ours_unchanged": ", torchvision's dataset"}.get(ours, "")
        detail = f"{seconds[ours]:.1f} s against {seconds[peer]:.1f} s"
        yield Row(
            f"{title}{how}, against {NAMES[peer]}",
            seconds[peer] / seconds[ours],
            target=target,
            detail=detail,
        )


def linked(photos: Path, count: int) -> Path:
    """A folder of `count` names for these photos."""
    files, folder = sorted(photos.glob("*/*")), photos.with_name(f"photos-{count}")
    for number in range(count):
        (path := folder / str(number % 10) / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.hardlink_to(files[number % len(files)])
    return folder


def write_texts(path: Path, count: int) -> Path:
    trees = (ast.parse(file.read_bytes()) for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    nodes = (
        node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)
    )
    texts = [" ".join(text.split()) for node in nodes if (text := ast.get_docstring(node))]
    path.write_text(json.dumps(np.random.default_rng(0).permutation(texts)[:count].tolist()))
    return path


def warm(photos: Path, passes: int) -> Row:
    runs = {
        f"{n} workers": partial(sides.loop, "decode", photos, workers=n)
        for n in (sides.CORES, 2 * sides.CORES)
    }
    seconds = timed(
        {"ours": partial(sides.ours, "decode", photos), **runs}, photos.parent, passes=passes, warm=1
    )
    best = min(runs, key=seconds.get)
    detail = f"{seconds['ours']:.1f} s against {seconds[best]:.1f} s with {best}"
    return Row(
        "JPEGs, warm, against the best DataLoader", seconds[best] / seconds["ours"], target=2, detail=detail
    )


def run(quick: bool) -> Iterable[Row]:
    count, passes = (120, 1) if quick else (6000, 3)
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(photos := Path(folder, "photos"), count)
        reading = {
            ("ours", "loop"): 1.5,
            ("ours", "daft"): 1.4,
            ("ours", "spdl"): 1,
            ("ours_on_ray", "ray_data"): 2,
        }
        yield from compare(f"{count:,} JPEGs", "decode", photos, reading, passes)
        # Both sides run the same `__getitem__`, so they differ by less than two passes do.
        unchanged = {("ours_unchanged", "loop"): 1}
        yield from compare(f"{count:,} JPEGs", "decode", photos, unchanged, 3 * passes)
        yield warm(photos, passes)
        yield from compare(f"{10 * count:,} JPEGs", "decode", linked(photos, 10 * count), reading, 1)
        scoring = {("ours", "loop"): 1.5, ("ours", "daft"): 1.1, ("ours_unchanged", "loop"): 1.25}
        yield from compare(
            f"ResNet-18 on {count // 6:,} JPEGs", "resnet18", linked(photos, count // 6), scoring, passes
        )
        texts = write_texts(Path(folder, "texts.json"), count // 2)
        encoding = {("text_ours", "text_loop"): 2, ("text_ours", "sentence_transformers"): 1}
        yield from compare(f"MiniLM on {count // 2:,} texts", "text", texts, encoding, passes)
