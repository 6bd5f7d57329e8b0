"""Plain `read_datasource` into `iter_torch_batches`, against `DataLoader` at its best worker count.

The loader's workers persist between passes. Its worker count is the fastest of a trial on part of the
data. Both sides take batches of 256, and sum the labels and one pixel of every sample.

Three passes warm each side, since it takes that many until every worker has mapped the object store's
pages, and seven are timed. Where a pass is long, one warms and three are timed.
Ours reads a `TensorDataset` so fast that its pass there is ten epochs. Both sides are given that
dataset ready-made, since a factory would draw its random bytes again in each epoch.

The first read starts Ray, as in a script that does not call `ray.init`.
"""

import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from torch.utils.data import DataLoader, Dataset, Subset

import ray_torchsource as rts
from benchmarks import workloads
from benchmarks.harness import Row, race

BATCH = 256


def checksum(batches: Iterable) -> tuple[int, int, int]:
    rows = labels = pixels = 0
    for x, y in batches:
        rows += len(y)
        labels += int(y.numpy().sum())
        pixels += int(x.numpy()[..., 7, 7].sum(dtype="int64"))
    return rows, labels, pixels


def through_ray(source: Callable[[], Dataset] | Dataset, **options: int) -> Callable[[], Iterator]:
    import ray

    data = ray.data.read_datasource(rts.TorchDatasource(source, column_names=("x", "y"), **options))
    return lambda: ((batch["x"], batch["y"]) for batch in rts.iter_torch_batches(data, batch_size=BATCH))


def loader(dataset: Dataset, workers: int) -> DataLoader:
    with warnings.catch_warnings(action="ignore"):  # About more workers than cores.
        return DataLoader(dataset, BATCH, num_workers=workers, persistent_workers=workers > 0)


def best_workers(dataset: Dataset, choices: Iterable[int], trial_rows: int) -> int:
    part = Subset(dataset, range(min(trial_rows, len(dataset))))
    seconds = race({str(n): partial(checksum, loader(part, n)) for n in choices}, passes=1)
    return int(min(seconds, key=seconds.get))


def compare(
    name: str,
    source: Callable[[], Dataset] | Dataset,
    target: float,
    choices: Iterable[int],
    trial_rows: int,
    epochs: int = 1,
    is_long: bool = False,
    **options: int,
) -> Row:
    dataset = source() if callable(source) else source
    workers = best_workers(dataset, choices, trial_rows)
    peer, ours = loader(dataset, workers), through_ray(source, **options)
    sides = {"ours": lambda: {checksum(ours()) for _ in range(epochs)}, "peer": lambda: {checksum(peer)}}
    seconds = race(sides, warm=1, passes=3) if is_long else race(sides, warm=3, passes=7)
    seconds["ours"] /= epochs
    rate = {side: f"{len(dataset) / taken:,.0f}" for side, taken in seconds.items()}
    detail = f"{rate['ours']} rows/s; DataLoader with {workers} workers {rate['peer']}"
    return Row(name, seconds["peer"] / seconds["ours"], target=target, detail=detail)


def task_peak_mib(length: int) -> int:
    """Reads everything in one task, and returns the private memory of its worker at its highest."""
    import psutil
    import ray

    def resident(batch: object) -> dict:
        memory = psutil.Process().memory_info()
        return {"mib": [(memory.rss - memory.shared) >> 20]}

    source = rts.TorchDatasource(partial(workloads.Floats, length))
    data = ray.data.read_datasource(source, override_num_blocks=1, max_calls=1)
    return max(row["mib"] for row in data.map_batches(resident, batch_size=None, max_calls=1).take_all())


def cold_seconds(side: str, folder: Path) -> float:
    """From launching Python to holding the first batch."""
    command = [sys.executable, "-m", "benchmarks.reading", side, folder]
    started = time.time()
    return float(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1]) - started


def run(quick: bool) -> Iterator[Row]:
    import ray

    scale = 20 if quick else 1
    small = 1_200_000 // scale
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        workloads.write_jpegs(folder, 6000 // scale)
        cold = {side: cold_seconds(side, folder) for side in ("ours", "peer")}
        ray.data.DataContext.get_current().enable_progress_bars = False
        photos = partial(workloads.jpegs, folder)
        yield compare("6,000 JPEGs, resized to 224", photos, 0.95, (0, 2, 4), 1024, is_long=True)
    yield compare("1.2 million floats", partial(workloads.Floats, small), 1.3, (0, 1, 2, 4), 200_000)
    tensors = workloads.in_memory(small)
    yield compare(
        "TensorDataset, given as an object", tensors, 15, (0, 1, 2, 4), 200_000, epochs=10, is_long=True
    )
    waiting = partial(workloads.Waiting, 65_536 // scale)
    yield compare(
        "5 ms wait, `io_threads=64`", waiting, 1.5, (32, 64), 16_384 // scale, is_long=True, io_threads=64
    )
    once, tenfold = task_peak_mib(small // 4), task_peak_mib(10 * small // 4)
    yield Row(
        "A task's peak memory at 10x the data", tenfold / once, detail=f"{once} MiB, then {tenfold} MiB"
    )
    yield Row("Cold start to the first batch", cold["ours"], " s", detail=f"DataLoader {cold['peer']:.1f} s")
    for shuffle in False, True:
        started = time.perf_counter()
        data = rts.from_torch(partial(workloads.Floats, 10**9), shuffle=shuffle)
        assert (data.count(), len(data.take(10))) == (10**9, 10)
        yield Row(f"`count()` and `take(10)` of 10^9, `{shuffle=}`", time.perf_counter() - started, " s")


if __name__ == "__main__":
    photos = partial(workloads.jpegs, Path(sys.argv[2]))
    next(iter(through_ray(photos)() if sys.argv[1] == "ours" else loader(photos(), 2)))
    print(time.time())
