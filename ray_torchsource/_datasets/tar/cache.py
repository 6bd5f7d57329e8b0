"""The folder of the shards' indexes, which any number of processes fill together.

An index is named for its shard's place and version, appears whole or not at all, and never changes. A lock
for each keeps two processes from doing the same work. The system frees it when its holder dies.
"""

import os
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from ray_torchsource._datasets.files.file import fetch_many
from ray_torchsource._datasets.remote.versions import changed
from ray_torchsource._datasets.tar.index import (
    VERSION,
    Index,
    Summary,
    encoded,
    map_index,
    read_summary,
)
from ray_torchsource._datasets.tar.listing import ShardFile
from ray_torchsource._datasets.tar.members import BadArchive
from ray_torchsource._datasets.tar.reading import ReadAhead, ShardReader, gap_of
from ray_torchsource._datasets.tar.scanning import scan

FOLDER_VARIABLE = "RAY_TORCHSOURCE_CACHE"


def index_path(shard: ShardFile) -> Path:
    """Each machine has a cache folder of its own, so no dataset holds this path."""
    folder = os.environ.get(FOLDER_VARIABLE)
    if not folder:
        folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ray-torchsource")
    return Path(os.path.expanduser(folder), "tar", f"{shard.state}.v{VERSION}")


def summaries_of(shards: list[ShardFile]) -> list[Summary]:
    """The header of each shard's index. Missing indexes are built, many at a time."""
    distinct = {shard.state: shard for shard in shards}
    found = {state: read_summary(index_path(shard)) for state, shard in distinct.items()}
    # What another process is building is first passed over, so that the ranks share the work.
    for wait in False, True:
        missing = [shard for state, shard in distinct.items() if found[state] is None]
        if not missing:
            break
        outcomes = fetch_many(partial(_summary, wait=wait), missing)
        bar = tqdm(desc="Indexing", total=len(missing), unit="shard", delay=2, leave=False, disable=None)
        with closing(outcomes), bar:  # type: ignore[type-var]
            for shard, outcome in zip(missing, outcomes, strict=True):
                if isinstance(outcome, Exception):
                    raise outcome
                found[shard.state] = outcome
                bar.update()
    return [found[shard.state] for shard in shards]  # type: ignore[misc]


def open_index(shard: ShardFile, digest: int) -> Index:
    """The index with this digest. It is built again if this machine lacks it, or has a damaged one."""
    path = index_path(shard)
    mapped = map_index(path)
    if mapped is None:
        with _locked(path, wait=True):
            mapped = map_index(path)
            if mapped is None:
                _build(shard, path)
                mapped = map_index(path)
    if mapped is None or mapped[0].digest != digest:
        raise changed(shard.file)
    return mapped[1]


def _summary(shard: ShardFile, *, wait: bool) -> Summary | None:
    """None if another process is building the index, and `wait` is false."""
    path = index_path(shard)
    try:
        with _locked(path, wait=wait):
            return read_summary(path) or _build(shard, path)
    except Timeout:
        return None


@contextmanager
def _locked(path: Path, *, wait: bool) -> Iterator[None]:
    lock = FileLock(path.with_suffix(".lock"))
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        held = lock.acquire(blocking=wait)
    with held:
        yield


def _build(shard: ShardFile, path: Path) -> Summary:
    reader = ShardReader(shard)
    ahead = ReadAhead(shard, reader.read, least=gap_of(shard) // 2)
    try:
        with reader.kept_open():
            summary, content = encoded(scan(ahead.read, shard.size))
    except BadArchive as error:
        raise ValueError(f"The shard {shard.file} {error}") from None
    # A name of its own, since some network file systems lock only within a machine.
    partial_path = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    with _writing(path):
        try:
            partial_path.write_bytes(content)
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)
    return summary


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except Timeout:  # It is an OSError too.
        raise
    except OSError as error:
        raise OSError(
            f"A tar shard's index cannot be written in {path.parent} ({error.strerror}). "
            f"Set {FOLDER_VARIABLE} to a folder that you can write to."
        ) from error
