"""How many samples go into a batch, a segment and a chunk."""

import math

from ray_torchsource._jobs.settings import Batching

# The most bytes in a batch, its most rows, and its most rows from a `collate_fn`, which often pads.
_ON_CPU = 6 * 2**20, 256, 32
_ON_GPU = 64 * 2**20, 256, 128
LEAST_ROWS = 4
_LEAST_ROWS_BYTES = 64 * 2**20  # Samples that would exceed this in fours go in twos, or alone.
_UNSCORED_ROWS = 256
_UNSCORED_BYTES = 6 * 2**20
_SORTED_BATCHES = 16
_MOST_SHORT_BATCHES = 4  # A batch of short samples has up to so many times the usual rows.
_SORTED_BYTES = 32 * 2**20
# Each step of a model that generates reads all its weights, whatever the rows, so its batches are larger.
_GENERATING_BYTES = 24 * 2**20
_SORTED_GENERATING_BYTES = 4 * _GENERATING_BYTES
_SMALL_BATCHES = 8
_SMALL_BYTES = 2**20


def budget(batching: Batching, size: int, mean_length: float) -> tuple[int, float]:
    """For samples that are regrouped by length: the most rows in a batch, and the most tokens with padding.

    The budget follows from the samples' mean length, so it suits frames and characters too. On a CPU it is
    half of a plain batch, which pads less and fits the caches better. `size` is that batch's rows.
    """
    if batching.batch_size or batching.model_generates:  # Short prompts may have long answers.
        return size, math.inf
    share = 1 if batching.on_gpu else 0.5
    return _MOST_SHORT_BATCHES * size, share * size * mean_length


def power_of_two_within(limit: float) -> int:
    return 2 ** max(0, int(limit).bit_length() - 1)


def batch_size(batching: Batching, row_bytes: float) -> int:
    """By the samples' size alone, so that it is the same in every run."""
    if batching.batch_size:
        return batching.batch_size
    most_bytes, most, most_collated = _ON_GPU if batching.on_gpu else _ON_CPU
    if batching.model_generates:
        most_bytes = max(most_bytes, _GENERATING_BYTES)
    fitting = power_of_two_within(most_bytes / row_bytes)
    least = min(LEAST_ROWS, power_of_two_within(_LEAST_ROWS_BYTES / row_bytes))
    return max(least, min(fitting, most_collated if batching.may_pad else most))


def rows_together(batching: Batching | None) -> int:
    """Where the samples are cut at multiples of this, the batches are those of a plain loop."""
    if batching is None or not (batching.batch_size or batching.may_pad):
        return 1
    return batch_size(batching, 1)


def _sorted_batches(batching: Batching, batch_bytes: float) -> int:
    """How many batches are regrouped by length at once."""
    most_bytes = _SORTED_GENERATING_BYTES if batching.model_generates else _SORTED_BYTES
    fitting = int(most_bytes // batch_bytes)
    return min(_SORTED_BATCHES, fitting) if batching.may_regroup and fitting >= 4 else 1


def segment_rows(batching: Batching, row_bytes: float) -> int:
    """The most samples in a segment. Small batches share one, since each segment has a fixed cost."""
    size = batch_size(batching, row_bytes)
    small = min(_SMALL_BATCHES, int(_SMALL_BYTES // (size * row_bytes)))
    return size * max(small, _sorted_batches(batching, size * row_bytes))


def expanded_rows(batching: Batching | None, row_bytes: float) -> int:
    """The most chunks in a segment, where samples are expanded."""
    if batching is None:
        return max(1, min(_SMALL_BATCHES * _UNSCORED_ROWS, int(_UNSCORED_BYTES / row_bytes)))
    return segment_rows(batching, row_bytes)


def chunk_rows(batching: Batching | None, io_threads: int, row_bytes: float, *, sliced: bool = False) -> int:
    """The fewest samples that a local worker fetches at once."""
    if batching is None:
        rows = max(1, min(2**16 if sliced else _UNSCORED_ROWS, int(_UNSCORED_BYTES / row_bytes)))
    else:
        size = batch_size(batching, row_bytes)
        rows = size * _sorted_batches(batching, size * row_bytes)
        preprocessed = [step.size for stage in batching.stages for step in stage.steps]
        rows = rounded_up(max([1, *(size for size in preprocessed if isinstance(size, int))]), rows)
    return rows if io_threads == 1 else rounded_up(2 * io_threads, rows)


def longer_chunk(rows: int, row_bytes: float, row_seconds: float) -> int:
    """A multiple of `rows`, for samples so small and quick that a chunk's fixed cost would show."""
    fitting = min(_SMALL_BATCHES, _SMALL_BYTES / (rows * row_bytes), 0.05 / (rows * max(row_seconds, 1e-9)))
    return rows * power_of_two_within(fitting)


def rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
