"""What a reader gives: samples, and a `Failure` in the place of each one that it could not get."""

from collections.abc import Callable
from dataclasses import dataclass
from traceback import format_exception
from typing import Any, NamedTuple

from ray_torchsource._core.errors import is_from_a_bad_fork
from ray_torchsource._core.storage import redact

# Each raises if a sample's error is really this process's. Ray's workers add one.
BLAMING_THE_PROCESS: set[Callable[[Exception], None]] = set()


@dataclass(frozen=True)
class Failure:
    """Stands where a sample could not be read.

    Args:
        error: What was raised.
        in_conversion: The sample was fetched, and failed only afterwards. So even a stream can go on.
        key: The sample's key in a job, where that is a field of the sample and is known all the same.
    """

    error: Exception
    in_conversion: bool = False
    key: Any = None

    def __post_init__(self) -> None:
        if is_from_a_bad_fork(self.error):  # The process is at fault, so no sample may be skipped for it.
            raise self.error
        for check in BLAMING_THE_PROCESS:
            check(self.error)

    def __deepcopy__(self, copies: dict[int, Any]) -> "Failure":
        """Samples are copied where a dataset may refill them, and an error's copy has no traceback."""
        return self


def is_good(sample: Any) -> bool:
    """Whether a fetch gave a sample, and neither None nor a `Failure`."""
    return sample is not None and not isinstance(sample, Failure)


def ends_stream(sample: Any) -> bool:
    """Whether this stands for an error that a stream raised, after which a generator gives nothing more."""
    return isinstance(sample, Failure) and not sample.in_conversion


class BadSample(NamedTuple):
    """A failure as text, which can be sent to any process.

    Args:
        at: The sample's index, or its position in a stream's shard.
        reason: The error's type and text.
        trace: Its traceback.
        ends_stream: The stream raised, and so gives no more samples.
    """

    at: int
    reason: str
    trace: str = ""
    ends_stream: bool = False

    @classmethod
    def of(cls, index: int, sample: Failure | None, *, in_stream: bool = False) -> "BadSample":
        if sample is None:
            return cls(index, "it is None, unlike the other samples")
        reason = f"{type(sample.error).__name__}: {sample.error}"
        trace = "".join(format_exception(sample.error))
        return cls(index, redact(reason), redact(trace), in_stream and ends_stream(sample))


class Chunk(NamedTuple):
    """Samples that were read in one go, with their indices. In a stream, those are positions."""

    indices: list[int]
    samples: list[Any]

    def good(self) -> list[Any]:
        return list(filter(is_good, self.samples))
