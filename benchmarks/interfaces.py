"""What each interface itself costs, on 100 rows and on 100,000 that cost next to nothing.

- `predict` and `export`, as a function and as the command, on each engine. Each is timed from the start of
  its process to Parquet, against a plain loop. The Ray engine starts its own Ray, and there are two ranks.
- `setup_dataloader`, from the call to the end of one shuffled epoch, against the bare `DataLoader`.
- `tokenize` on 100 documents. The suite `tokens` has a large corpus.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from torch.utils.data import DataLoader

import ray_torchsource as rts
from benchmarks import vectors
from benchmarks.harness import Row, race
from benchmarks.loader import label_sum
from benchmarks.processes import timed
from benchmarks.tokens import tokenising

ENGINES = ("local", "ranks", "ray")
RANKS = 2


def in_processes(arguments: list, engine: str, rows: int) -> None:
    env = {**os.environ, vectors.ROWS_VARIABLE: str(rows)}
    each = [env]
    if engine == "ranks":
        count = {"WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS)}
        each = [env | count | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(RANKS)]
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", *map(str, arguments)]
        processes = [subprocess.Popen(command, env=own, stdout=log, stderr=log) for own in each]
        codes = [process.wait() for process in processes]
        if any(codes):
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read()[-3000:]}")


def by_function(call: str, engine: str, rows: int, out: Path) -> None:
    in_processes([vectors.__name__, call, engine, rows, out], engine, rows)


def by_command(call: str, engine: str, rows: int, out: Path) -> None:
    names = ["scaled_mlp", "to_predict"] if call == "predict" else ["to_export"]
    objects = [f"{vectors.__name__}:{name}" for name in names]
    in_processes(["ray_torchsource.cli", call, *objects, out, "--engine", engine], engine, rows)


def whole_jobs(call: str, rows: int, scratch: Path) -> Iterable[Row]:
    runs = {"loop": partial(by_function, call, "loop", rows)}
    for engine in ENGINES:
        runs[engine] = partial(by_function, call, engine, rows)
        runs[f"command {engine}"] = partial(by_command, call, engine, rows)
    seconds = timed(runs, scratch, passes=1, tolerance=1e-5)
    for engine in ENGINES:
        detail = f"{seconds[engine]:.1f} s against {seconds['loop']:.1f} s"
        detail += f"; the command {seconds[f'command {engine}']:.1f} s"
        yield Row(f"`{call}` on {rows:,} rows, {engine}", seconds["loop"] / seconds[engine], detail=detail)


def one_epoch(rows: int) -> Row:
    dataset = vectors.Vectors(rows)
    sides = {
        "bare": lambda: label_sum(DataLoader(dataset, 256, shuffle=True)),
        "ours": lambda: label_sum(rts.setup_dataloader(DataLoader(dataset, 256, shuffle=True), device=None)),
    }
    seconds = race(sides, passes=7)
    detail = f"{seconds['ours'] * 1e3:.3g} ms against {seconds['bare'] * 1e3:.3g} ms"
    return Row(f"`setup_dataloader` on {rows:,} rows", seconds["bare"] / seconds["ours"], detail=detail)


def run(quick: bool) -> Iterable[Row]:
    sizes = [100] if quick else [100, 100_000]
    with tempfile.TemporaryDirectory() as folder:
        for call in "predict", "export":
            for rows in sizes:
                yield from whole_jobs(call, rows, Path(folder))
        yield from map(one_epoch, sizes)
        yield tokenising(Path(folder), 100 * 4000)
