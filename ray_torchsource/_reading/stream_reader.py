"""Taking samples from a stream, with the same steps that `reader.py` takes for a map-style dataset.

Each step wraps an iterator of samples. `streams/` opens and seeds the shard that they begin with.
"""

from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

from ray_torchsource._core.errors import SampleError
from ray_torchsource._core.hangs import named_if_stuck
from ray_torchsource._reading.crashes import CrashLog
from ray_torchsource._reading.lazy_images import with_images_loaded
from ray_torchsource._reading.reuse import ReuseGuard
from ray_torchsource._reading.samples import BadSample, Chunk, Failure, ends_stream, is_good

# A stream's reader reports its bad samples with its next batch, which may never come.
_MOST_IN_A_ROW = 10_000


def with_crashes_noted(samples: Iterator[Any], crashes: CrashLog, first_index: int) -> Iterator[Any]:
    """Notes each sample while the stream makes it. They are numbered from `first_index` on."""
    for index in count(first_index):
        crashes.enter(index)
        try:
            sample = next(samples)
        except StopIteration:
            return
        finally:
            crashes.leave()
        yield sample


def safe_to_hold(samples: Iterator[Any], guard: ReuseGuard) -> Iterator[Any]:
    """Decodes each sample's lazy images, and copies the sample if the stream may overwrite it."""
    return map(guard.keep, map(with_images_loaded, samples))


@named_if_stuck(lambda names: f"Sample {names['position'] + len(names['taken'])} of the stream's shard")
def take_chunk(samples: Iterator[Any], position: int, size: int) -> Chunk:
    """The next `size` samples, numbered from `position`. A stream that raises ends in a `Failure`."""
    taken: list[Any] = []
    try:
        taken.extend(islice(samples, size))
    except Exception as error:
        taken.append(Failure(error))
    return Chunk(list(range(position, position + len(taken))), taken)


def stream_chunks(samples: Iterator[Any], next_size: Callable[[], int]) -> Iterator[Chunk]:
    """All of a stream, in chunks of the sizes that `next_size` gives."""
    position = 0
    while True:
        size = next_size()
        chunk = take_chunk(samples, position, size)
        if chunk.samples:
            yield chunk
        if len(chunk.samples) < size or ends_stream(chunk.samples[-1]):
            return
        position += size


class GoodSamples(Iterator[Any]):
    """A stream without its bad samples, which gather in `bad`.

    An iterator that can go on after an error is asked again. A generator ends with it, so that one is raised.
    """

    def __init__(self, samples: Iterator[Any]) -> None:
        self._samples = samples
        self.position = 0
        self.bad: list[BadSample] = []

    def __next__(self) -> Any:
        raised = None  # By the stream, when it was last asked.
        for _ in range(_MOST_IN_A_ROW):
            self.position += 1
            try:
                sample = with_images_loaded(next(self._samples))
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
