"""The bad samples of one pass, and when they end the job."""

import re
from collections.abc import Sequence

from ray_torchsource._core.errors import SampleError
from ray_torchsource._jobs.segments import Failed
from ray_torchsource._jobs.work import Source
from ray_torchsource._reading.budget import ErrorBudget, sample_error
from ray_torchsource._reading.samples import BadSample
from ray_torchsource._store.keys import Key

ALIKE_ROWS = 100
# A stream cannot be tried at other places, so more of its first samples have to fail.
_ALIKE_ROWS_OF_A_STREAM = 10_000
_LOGGED = 10
# How torch and torchvision refuse the pixels that our datasets give.
_REFUSED_BYTES = re.compile(r"unsigned char|\bByte(Tensor)?\b|Got torch\.uint8")
_BYTES_TO_FLOATS = (
    "The model seems to have got uint8 pixels where it needs floats. Convert and normalise them first, as in "
    "torch.nn.Sequential(v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std), model)."
)


class AllFailing(Exception):
    """No row is good so far, and enough have failed alike to try some from across the data."""


def name_of(failure: Failed, source: Source, shard: int = 0) -> Key:
    """Its key, or words for a sample whose key could not be had."""
    if failure.key is not None:
        return failure.key
    return f"sample {failure.sample}" + (f" of shard {shard}" if (source.shards or 1) > 1 else "")


def are_alike(failures: Sequence[Failed]) -> bool:
    """Whether all failed at one step, with one type of error. Their texts may each name their own sample."""
    return len({(failure.step, failure.reason.partition(":")[0]) for failure in failures}) == 1


class Failures:
    """A pass's bad samples. They end it once the budget is spent, or where the call itself seems wrong.

    Args:
        source: The data.
        max_errors: The job's.
        may_be_the_call: Whether the call itself may still be what is wrong.
    """

    def __init__(self, source: Source, max_errors: int, *, may_be_the_call: bool) -> None:
        self._source = source
        self._budget = ErrorBudget(max_errors, "The job", _LOGGED)
        self._may_be_the_call = may_be_the_call
        self.all: list[Failed] = []
        self.reasons: dict[Key, str] = {}

    def add(self, failure: Failed, shard: int, *, has_good_row: bool) -> None:
        name = name_of(failure, self._source, shard)
        if not self._budget.skip(_as_bad_sample(failure), repr(name)):
            raise self._error(failure, self._budget.fix_for(_as_bad_sample(failure)))
        self.all.append(failure)
        self.reasons[name] = failure.reason

        is_stream = self._source.length is None
        is_enough = len(self.all) == (_ALIKE_ROWS_OF_A_STREAM if is_stream else ALIKE_ROWS)
        if is_enough and self._may_be_the_call and not has_good_row and are_alike(self.all):
            raise self.the_calls_error(f"the first {len(self.all):,} samples") if is_stream else AllFailing

    def the_calls_error(self, which: str) -> SampleError:
        """`which` are the samples that failed, in words."""
        fix = f"No row is good: {which} have failed, so the fault is more likely the call's than the data's."
        return self._error(self.all[0], fix)

    def _error(self, failure: Failed, fix: str) -> SampleError:
        if failure.step == "scored" and _REFUSED_BYTES.search(failure.reason):
            fix = f"{_BYTES_TO_FLOATS}\n{fix}"
        of = self._source.name
        if failure.key is not None and (failure.key != failure.sample or failure.step != "read"):
            of += f", with the key {failure.key!r},"
        step = failure.step if failure.chunk is None else f"{failure.step} at chunk {failure.chunk}"
        return sample_error(_as_bad_sample(failure), of, fix, step)


def _as_bad_sample(failure: Failed) -> BadSample:
    return BadSample(failure.sample, failure.reason, failure.trace, failure.ends_stream)
