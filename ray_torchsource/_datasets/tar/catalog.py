"""The samples of all shards, numbered in a row. It holds a few numbers per shard, and none per sample."""

import logging
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_torchsource._datasets.files.listing import Source
from ray_torchsource._datasets.keyed import Hashes, Indices, file_hashes
from ray_torchsource._datasets.tar.cache import open_index, summaries_of
from ray_torchsource._datasets.tar.index import Index
from ray_torchsource._datasets.tar.listing import ShardFile, ShardList

logger = logging.getLogger(__name__)

KEY = "key"
# Linux allows a process 65,530 maps.
_MAPPED_INDEXES = 8192
_mapped_index = lru_cache(_MAPPED_INDEXES)(open_index)


class Catalog:
    """Where each sample lies, and its key and stamp. With the indexes in the cache, it opens no shard.

    Args:
        source: The user's shards.
    """

    def __init__(self, source: Source) -> None:
        self.shards = ShardList(source)
        listed = [self.shards.shard(number) for number in range(len(self.shards))]
        summaries = summaries_of(listed)
        self._firsts = np.cumsum([0, *(summary.samples for summary in summaries)])
        self._digests = np.array([summary.digest for summary in summaries], np.uint64)
        self._stamps = file_hashes((shard.size, shard.file.mtime_ns, None) for shard in listed)
        _report_links(listed, [summary.links for summary in summaries])
        if not len(self):
            raise ValueError(
                f"No shard holds a sample ({len(listed):,} were read, such as {listed[0].file}). "
                "A sample is made of files with one name and an ending each, such as 001.jpg and 001.cls."
            )

    def __len__(self) -> int:
        return self._firsts.item(-1)

    def index_of(self, number: int, shard: ShardFile) -> Index:
        return _mapped_index(shard, self._digests.item(number))

    def locate(self, indices: Indices) -> tuple[Indices, Indices]:
        """Each sample's shard, and its row in that shard's index."""
        numbers = self._firsts.searchsorted(indices, "right") - 1
        return numbers, indices - self._firsts[numbers]

    def keys(self, indices: Indices) -> pa.Array:
        numbers, rows = self.locate(indices)
        order = np.argsort(numbers, kind="stable")
        names = [pa.array([], pa.large_string())]
        for number, chosen in _runs(numbers[order]):
            index = self.index_of(number, self.shards.shard(number))
            names.append(index.names.take(rows[order[chosen]]))
        in_order = pa.concat_arrays(names).take(np.argsort(order))
        slash = pa.scalar("/", pa.large_string())
        return pc.binary_join_element_wise(self.shards.names.take(numbers), in_order, slash)

    def stamps(self, indices: Indices) -> Hashes | None:
        if not self.shards.files.has_times:
            return None
        numbers, _ = self.locate(indices)
        return self._stamps[numbers]

    def outline(self) -> list[str]:
        """For each shard, its name and a digest of its samples' names and offsets."""
        names = self.shards.names.to_pylist()
        return [f"{name} {digest}" for name, digest in zip(names, self._digests.tolist(), strict=True)]


def _runs(numbers: Indices) -> Iterator[tuple[int, slice]]:
    """Each of the sorted numbers once, with the places where it stands."""
    distinct, starts, counts = np.unique(numbers, return_index=True, return_counts=True)
    for number, start, count in zip(distinct.tolist(), starts.tolist(), counts.tolist(), strict=True):
        yield number, slice(start, start + count)


def _report_links(shards: list[ShardFile], links: list[int]) -> None:
    if any(links):
        logger.warning(
            "%d members are links, and are left out, such as some in %s. To store what they lead to, pack "
            "with `tar --dereference --hard-dereference`.",
            sum(links),
            shards[int(np.argmax(links))].file,
        )
