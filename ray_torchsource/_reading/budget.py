"""The error budget: how many bad samples a pass may skip, and the error for one too many."""

import logging
from collections.abc import Hashable, Iterable

from ray_torchsource._core.errors import InWorker, SampleError
from ray_torchsource._reading.samples import BadSample

logger = logging.getLogger(__name__)


class ErrorBudget:
    """The `max_errors` of one pass.

    Args:
        max_errors: The most samples that may be skipped.
        spender: Who skips them, to begin a sentence: "The job", say.
        most_logged: Only so many get a line in the log. None logs each.
    """

    def __init__(self, max_errors: int, spender: str, most_logged: int | None = None) -> None:
        self.max_errors = max_errors
        self.used = 0
        self._spender = spender
        self._most_logged = max_errors if most_logged is None else most_logged
        self._counted: set[Hashable] = set()

    def skip(self, bad: BadSample, label: str | None = None, identity: Hashable = None) -> bool:
        """Counts and logs a bad sample, if it may be skipped. Returns whether it may.

        Args:
            bad: The sample.
            label: What the log calls it, in the place of its index.
            identity: Where a sample can be reported twice, as by a task that is run again: what tells it
                from the others. It then counts once.
        """
        if identity in self._counted:
            return True
        if bad.ends_stream or self.used == self.max_errors:
            return False
        self.used += 1
        if identity is not None:
            self._counted.add(identity)
        if self.used <= self._most_logged:
            label = label or f"sample {bad.at}"
            logger.warning(
                "Skipped %s (%d of max_errors=%d): %s", label, self.used, self.max_errors, bad.reason
            )
        return True

    def spend(self, bad_samples: Iterable[BadSample], of: str) -> SampleError | None:
        """Skips these samples of the dataset `of`, and returns the error for one too many."""
        for bad in bad_samples:
            if not self.skip(bad):
                return sample_error(bad, of, self.fix_for(bad))
        return None

    def fix_for(self, bad: BadSample) -> str:
        """What a user can do about a sample that was not skipped."""
        if bad.ends_stream:
            return (
                "A stream cannot go on after that. Catch the error there and yield None, with max_errors=N, "
                "or leave the sample out."
            )
        if not self.max_errors:
            return "Pass max_errors=N to skip up to N bad samples."
        return (
            f"{self._spender} has already skipped max_errors={self.max_errors} samples in this pass. "
            "Raise that, or mend the data."
        )


def sample_error(bad: BadSample, of: str, fix: str, step: str = "read") -> SampleError:
    """The error that a bad sample ends a pass with. `of` names its dataset, and `step` what has failed."""
    error = SampleError(f"sample {bad.at} of {of} could not be {step} ({bad.reason}).\n{fix}", bad.at)
    if bad.trace:
        error.__cause__ = InWorker(f"\n{bad.trace}")
    return error
