"""Ray's blocks: to and from its column types, to and from batches, and re-batching."""

from ray_torchsource._blocks.digests import digest
from ray_torchsource._blocks.exporting import to_batch, to_numpy, to_torch
from ray_torchsource._blocks.importing import from_batch
from ray_torchsource._blocks.joining import concat, rebatch
from ray_torchsource._blocks.ray_types import as_table, dense_view, to_block

__all__ = [
    "as_table",
    "concat",
    "dense_view",
    "digest",
    "from_batch",
    "rebatch",
    "to_batch",
    "to_block",
    "to_numpy",
    "to_torch",
]
