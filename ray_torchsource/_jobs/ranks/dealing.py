"""Dividing the data among the ranks, evenly in what is left to score and in what is only to be compared."""

import heapq
import secrets
from dataclasses import replace

import numpy as np
import xxhash
from numpy.typing import NDArray

from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.survey import Inventory
from ray_torchsource._store.keys import Indices
from ray_torchsource._store.shared_folder import SharedFolder
from ray_torchsource._store.shares import Deal

Flags = NDArray[np.bool_]


def data_digest(job: Job, inventory: Inventory) -> str:
    """Of all that ranks must have alike and that their identity leaves out, as far as it needs no sample."""
    source = inventory.source
    facts = source.key_kind, source.length, inventory.keys_digest, job.options.seed or 0, job.version
    digest = xxhash.xxh3_128(repr((*facts, job.options.epoch or 0)).encode())
    digest.update(inventory.indices.tobytes())
    if inventory.stamps is not None:
        digest.update(inventory.stamps.tobytes())
    return digest.hexdigest()


def is_left(inventory: Inventory, folder: SharedFolder) -> Flags:
    """For each sample of a map-style dataset, whether it has to be scored, as far as a listing shows."""
    if not len(folder.finished):
        return np.ones(len(inventory.indices), bool)
    if inventory.numbers is None:
        return ~np.isin(inventory.indices, folder.finished.indices())
    is_new = inventory.numbers < 0
    if inventory.stamps is None:
        return is_new
    return is_new | (folder.finished.stamps[inventory.numbers] != inventory.stamps)


def new_deal(
    job: Job, inventory: Inventory, folder: SharedFolder, tar_shards: Indices | None, probes: list[int]
) -> Deal:
    ranks = folder.rank.count
    length = inventory.source.length
    left = None
    if length is None:
        # A limit takes the first samples of the first shards, which only one reader can count.
        owners = np.arange(inventory.source.shards or 1) % (ranks if job.limit is None else 1)
    else:
        to_score = is_left(inventory, folder)
        if tar_shards is None:
            batch_size = job.batching and job.batching.batch_size
            owners = _in_runs(to_score, ranks, batch_size or 1)
        else:
            owners = _by_shard(to_score, ranks, tar_shards)
        left = np.bincount(owners[to_score], minlength=ranks).tolist()
    has_rows = len(folder.finished) > 0
    was_updating = has_rows and length is not None and folder.record.resumable_length != length
    return Deal(
        id=secrets.token_hex(6),
        ranks=ranks,
        data=data_digest(job, inventory),
        probes=probes,
        limit=job.limit,
        launch=folder.rank.launch,
        is_update=folder.was_complete or was_updating,
        has_earlier_rows=has_rows,
        left=left,
        owners=owners.astype(np.min_scalar_type(ranks)),
    )


def _in_runs(to_score: Flags, ranks: int, batch_size: int) -> Indices:
    """Each rank gets consecutive samples of either kind, in whole batches, as a plain loop would cut them."""
    owners = np.empty(len(to_score), np.int64)
    for is_chosen in to_score, ~to_score:
        batches = np.arange(is_chosen.sum()) // batch_size
        owners[is_chosen] = batches * ranks // (batches.max(initial=0) + 1)
    return owners


def _by_shard(to_score: Flags, ranks: int, shards: Indices) -> Indices:
    """Whole shards, from the largest down, each to the rank that has least so far."""
    sizes = np.bincount(shards)
    left = np.bincount(shards[to_score], minlength=len(sizes))
    owner_of = np.zeros(len(sizes), np.int64)
    for weights in left, np.where(left == 0, sizes, 0):
        loads = [(0, rank) for rank in range(ranks)]
        for shard in np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)].tolist():
            load, rank = loads[0]
            owner_of[shard] = rank
            heapq.heapreplace(loads, (load + int(weights[shard]), rank))
    return owner_of[shards]


def share_of(inventory: Inventory, deal: Deal, ranks: list[int]) -> Inventory:
    """What the deal gives these ranks."""
    chosen = np.flatnonzero(np.isin(deal.owners, ranks))
    if inventory.source.length is None:
        return replace(inventory, shards=chosen.tolist())
    return inventory.only(chosen)
