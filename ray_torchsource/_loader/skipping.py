"""Counting bad samples against `max_errors` on one rank."""

from collections.abc import Iterable

from ray_torchsource._core.errors import SampleError
from ray_torchsource._reading.budget import ErrorBudget, sample_error
from ray_torchsource._reading.samples import BadSample


class RankBudget(ErrorBudget):
    """One rank's budget for one pass over the dataset `name`."""

    def __init__(self, name: str, max_errors: int) -> None:
        super().__init__(max_errors, "This rank")
        self._name = name

    def spend(self, bad_samples: Iterable[BadSample]) -> SampleError | None:
        """Returns the error for one too many. The loader raises it at the step that it belongs to."""
        for bad in bad_samples:
            if not self.skip(bad):
                return sample_error(bad, self._name, self.fix_for(bad))
        return None
