"""Bad samples under `max_errors`: leaving them out where they are read, and counting them on each rank."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ray_torchsource._core.errors import InWorker, SampleError
from ray_torchsource._loader.log import logger
from ray_torchsource._reading.indexed import BadSample, Failure, is_good
from ray_torchsource._reading.lazy_images import all_with_images_loaded, with_images_loaded

# A stream's reader reports with its next batch, which may never come.
_MOST_IN_A_ROW = 10_000


class Budget:
    """One rank's, for one pass."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._most, self._used = name, most, 0

    def spend(self, bad: Iterable[BadSample]) -> SampleError | None:
        for sample in bad:
            if self._used == self._most:
                error = SampleError(
                    f"sample {sample.at} of {self._name} could not be read ({sample.reason}).\nThis rank has "
                    f"already skipped max_errors={self._most} samples in this epoch. Raise that, or mend "
                    "the data.",
                    sample.at,
                )
                error.__cause__ = InWorker(f"\n{sample.trace}") if sample.trace else None
                return error
            self._used += 1
            logger.warning(
                "Skipped sample %s (%d of max_errors=%d): %s",
                sample.at,
                self._used,
                self._most,
                sample.reason,
            )
        return None


def good_samples(
    fetch: Callable[[int], Any], indices: Sequence[Any], places: Iterable[int], bad: list[BadSample]
) -> list[tuple[Any, Any]]:
    """Each good sample with its index. `fetch` takes one of the `places` in `indices`."""
    samples = []
    for place in places:
        index = indices[place]
        try:
            sample, _ = with_images_loaded(fetch(place))
        except Exception as error:
            sample = Failure(error)
        if is_good(sample):
            samples.append((sample, index))
        else:
            bad.append(BadSample.of(index, sample))
    return samples


def are_all_good(samples: list[Any]) -> bool:
    """Whether a batch that was fetched at once holds no None and no damaged image."""
    return all(map(is_good, all_with_images_loaded(samples)))


class GoodSamples(Iterator[Any]):
    """A stream without its bad samples. A generator ends with its error, so that one is raised."""

    def __init__(self, samples: Iterator[Any]) -> None:
        self._samples = samples
        self.position = 0
        self.bad: list[BadSample] = []

    def __next__(self) -> Any:
        raised = None  # By the stream, when it was last asked.
        for _ in range(_MOST_IN_A_ROW):
            self.position += 1
            try:
                sample = with_images_loaded(next(self._samples))[0]
                raised = None
            except StopIteration:
                if raised is None:
                    raise
                self.bad.pop()
                raised.add_note("The stream ended with this. To skip a sample, catch it and yield None.")
                raise raised from None
            except Exception as error:
                raised = error
                sample = Failure(error)
            if is_good(sample):
                return sample
            self.bad.append(BadSample.of(self.position - 1, sample))
        raise SampleError(
            f"{_MOST_IN_A_ROW:,} samples in a row are bad ({self.bad[-1].reason}).", self.position - 1
        )
