"""Training from SeaweedFS, behind a proxy that adds 30 ms to each request.

Tokens: 256 MB of uint16 ids, in windows of 2,049 and batches of 32, which reach the loop as int64. Ours are
four files as `tokenize` writes them. litdata has its own format, with `TokensLoader`, chunks of 64 MB,
`shuffle=True` and `StreamingDataLoader`, as its manual advises. Both have a cache folder. It is empty for a
first batch, and an earlier process has filled it for a cached epoch.

JPEGs: both sides decode as in the suite `tar_shards`, and neither has a cache. WebDataset streams presigned
URLs, and shuffles its shards and a buffer of 1,000 samples. Ours shuffles all samples.

Each pass is a new process whose imports are done. Its clock starts before the dataset is built. Each side
runs with several numbers of workers, and its fastest counts. The server and the proxy share the clients'
cores. Every window is compared with the corpus by its number and its last token, and every photo by its key
and a pixel.

`make stores` installs SeaweedFS, and `make bench` litdata. WebDataset needs `curl`.
"""

import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import object_store_sides as sides
from benchmarks.harness import Row
from benchmarks.sides import CORES
from benchmarks.tar_shards import write_shards
from devtools.loopback import ROOT
from devtools.proxy import Proxy, proxy_to
from devtools.s3 import S3
from devtools.stores import seaweedfs

DELAY = 0.03
FILES = 4
TOKEN_SIDES = {"ours": sides.our_tokens, "litdata": sides.litdata_tokens}
PHOTO_SIDES = {"ours": sides.our_photos, "WebDataset": sides.web_dataset_photos}


@dataclass
class Setting:
    folder: Path
    s3: S3
    proxy: Proxy
    passes: int

    def upload(self, name: str) -> None:
        from ray_torchsource._core.storage import Store, locate

        filesystem, top = locate(self.s3.uri(name))
        for path in (self.folder / name).iterdir():
            Store(filesystem).write(f"{top}/{path.name}", path.read_bytes())


@contextmanager
def setting(passes: int) -> Iterator[Setting]:
    peers = str(ROOT / ".venv" / "peers")
    sys.path.append(peers)
    os.environ["PYTHONPATH"] += os.pathsep + peers
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    multiprocessing.set_forkserver_preload(sides.IMPORTS)
    with (
        tempfile.TemporaryDirectory() as folder,
        seaweedfs() as s3,
        proxy_to(s3.endpoint, delay=DELAY) as proxy,
    ):
        os.environ["RAY_TORCHSOURCE_CACHE"] = f"{folder}/indexes"
        yield Setting(Path(folder), s3, proxy, passes)


def in_a_process(function: Callable, *arguments, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), sides.as_a_script) as process:
        return process.submit(function, *arguments, **options).result()


def fastest(runs: dict[tuple[str, int], Callable[[], float]], passes: int) -> dict[str, tuple[float, int]]:
    """For each side, the median seconds with its best number of workers, and that number."""
    seconds = {name: [] for name in runs}
    for number in range(passes):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            rivals = [min(times) for (side, _), times in seconds.items() if side == name[0] and times]
            if not seconds[name] or min(seconds[name]) < 2 * min(rivals):  # Or else it cannot win.
                seconds[name].append(runs[name]())
    best = {}
    for (side, workers), times in seconds.items():
        print(f"{side}, {workers} workers: {min(times):.3f} s to {max(times):.3f} s", file=sys.stderr)
        result = (statistics.median(times), workers)
        best[side] = min(result, best.get(side, result))
    return best


def compared(
    workload: str, best: dict[str, tuple[float, int]], target: float | None, samples: int = 0
) -> Row:
    """With `samples`, the detail gives rates."""
    details = []
    for seconds, workers in best.values():
        figure = f"{samples / seconds:,.0f} samples/s" if samples else f"{seconds:.2f} s"
        details.append(f"{figure} with {workers} workers")
    ours, peer = best
    ratio = best[peer][0] / best[ours][0]
    return Row(f"{workload}, against {peer}", ratio, target=target, detail=" against ".join(details))


class Tokens:
    def __init__(self, where: Setting, windows: int) -> None:
        self._where = where
        self._windows = windows
        self._last_tokens = in_a_process(sides.write_tokens, where.folder, windows, FILES)
        where.upload("ours")
        where.upload("litdata")
        self._resumed_at = int(0.9 * windows) // sides.BATCH
        self._states = {}

    def read(
        self, side: str, workers: int, *, batches: int | None, is_cached: bool = False, state=None
    ) -> sides.Read:
        cache = self._where.folder / f"cache of {side}"  # A state of litdata's holds this path.
        if not is_cached:
            shutil.rmtree(cache, ignore_errors=True)
        build = partial(TOKEN_SIDES[side], S3(self._where.proxy.endpoint), str(cache), workers)
        read = in_a_process(sides.read_tokens, build, batches, state)
        expected = self._windows if batches is None else batches * sides.BATCH
        is_right = np.array_equal(read.last_tokens, self._last_tokens[read.numbers])
        if not is_right or not len(set(read.numbers)) == len(read.numbers) == expected:
            raise AssertionError(f"{side} gave other windows than the corpus has.")
        return read

    def _race(
        self, seconds: Callable[[str, int], float], passes: int | None = None
    ) -> dict[str, tuple[float, int]]:
        runs = {
            (side, workers): partial(seconds, side, workers) for side in TOKEN_SIDES for workers in (0, CORES)
        }
        return fastest(runs, passes or self._where.passes)

    def fill_caches(self) -> None:
        in_a_process(
            sides.fill_our_cache, S3(self._where.proxy.endpoint), str(self._where.folder / "cache of ours")
        )
        self.read("litdata", 0, batches=None, is_cached=True)

    def uncached(self) -> Row:
        """A single pass, over an eighth of an epoch."""
        batches = self._windows // 8 // sides.BATCH
        best = self._race(lambda side, workers: self.read(side, workers, batches=batches).seconds, passes=1)
        return compared("tokens in a store, with an empty cache", best, None, batches * sides.BATCH)

    def save_states(self) -> None:
        for side in TOKEN_SIDES:
            for workers in 0, CORES:
                self._states[side, workers] = self.read(
                    side, workers, batches=self._resumed_at, is_cached=True
                )

    def first_batch(self) -> Row:
        best = self._race(lambda side, workers: self.read(side, workers, batches=1).seconds)
        return compared("tokens in a store, time to the first batch", best, 2)

    def resumed(self) -> Row:
        def seconds(side: str, workers: int) -> float:
            before = self._states[side, workers]
            read = self.read(side, workers, batches=1, state=before.state)
            if np.isin(read.numbers, before.numbers).any():
                raise AssertionError(f"{side} repeats windows after it resumes.")
            return read.seconds

        return compared("tokens in a store, the first batch after a resume at 90%", self._race(seconds), 2)

    def cached_epoch(self) -> Row:
        best = self._race(
            lambda side, workers: self.read(side, workers, batches=None, is_cached=True).seconds
        )
        return compared("tokens in a store, a cached epoch", best, 2, self._windows)


class Photos:
    def __init__(self, where: Setting, count: int) -> None:
        self._where = where
        self._count = count
        self._names = sorted(path.name for path in in_a_process(write_shards, where.folder, count).iterdir())
        where.upload("shards")
        self._expected = None

    def index(self) -> Row:
        seconds = in_a_process(sides.build_index, S3(self._where.proxy.endpoint))
        return Row(f"{self._count:,} JPEGs in tar shards in a store, building the index", seconds, " s")

    def first_epoch(self) -> Row:
        def seconds(side: str, workers: int) -> float:
            build = partial(PHOTO_SIDES[side], S3(self._where.proxy.endpoint), self._names, workers)
            taken, pixels = in_a_process(sides.read_photos, build)
            self._expected = self._expected or pixels
            if pixels != self._expected or len(pixels) != self._count:
                raise AssertionError(f"{side} gave other photos than the first side.")
            return taken

        runs = {(side, n): partial(seconds, side, n) for side in PHOTO_SIDES for n in (CORES, 2 * CORES)}
        workload = f"{self._count:,} shuffled JPEGs in tar shards in a store, the first epoch"
        return compared(workload, fastest(runs, min(3, self._where.passes)), 1, self._count)


def run(quick: bool) -> Iterable[Row]:
    with setting(passes=1 if quick else 5) as where:
        tokens = Tokens(where, 512 if quick else 62_464)
        tokens.fill_caches()
        yield tokens.cached_epoch()
        tokens.save_states()
        yield tokens.first_batch()
        yield tokens.resumed()
        yield tokens.uncached()
        photos = Photos(where, 240 if quick else 3600)
        yield photos.index()
        yield photos.first_epoch()
