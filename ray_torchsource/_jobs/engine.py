"""What a job asks of the engine that runs it: only where each stage runs. `stages.py` has their order."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, TypeVar

from ray_torchsource._jobs.preparing import Preparer
from ray_torchsource._jobs.segments import Recheck, Segment
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.staging import StagedPart, Staging
from ray_torchsource._jobs.survey import Inventory, Survey
from ray_torchsource._scoring.scorer import Scorer
from ray_torchsource._store.folder import Folder

T = TypeVar("T")
Pipeline = Any  # The engine's own form of a pass that has not run yet, such as a generator or a Ray dataset.


class SegmentRef(NamedTuple):
    """Stands for some consecutive segments, wherever they are.

    Args:
        value: The engine's own, such as the segment itself or a reference to a block.
        samples, nbytes: How much they hold.
        urgent: They may end the job, so the pass waits until they are committed.
    """

    value: Any
    samples: int
    nbytes: int
    urgent: bool = False


def is_urgent(segment: Segment, failures: int, job: Job, folder: Folder) -> bool:
    """Whether a segment may end the job. `failures` are those of the pass so far, with its own."""
    is_fatal = failures > job.options.max_errors or any(failure.ends_stream for failure in segment.failed)
    is_in_doubt = bool(segment.failed) and not folder.rows
    return is_fatal or is_in_doubt or segment.has_changes or segment.recheck is not None


class Engine(Protocol):
    """Made as `Engine(job, folder)`. A job calls `describe_model` if it has a model, then `survey`, and
    then makes its passes. To add an engine, write one of these and list it in `ENGINES` of `calls.py`.
    """

    on_ray: bool
    writers: int  # How many parts are staged at once.

    def describe_model(self, describe: Callable[[Scorer], T]) -> T:
        """Runs `describe` where the model can be built."""

    def survey(self, survey: Survey) -> Inventory:
        """Runs `survey` where the dataset can be built."""

    def start_scoring(self) -> bool:
        """Called before each pass that scores. Returns whether the model is on a GPU."""

    def read(self, preparer: Preparer) -> Pipeline:
        """Reads the samples of `preparer.work`, and has `preparer` collate them in the same workers."""

    def score(self, pipeline: Pipeline) -> Pipeline:
        """Puts the segments through a `SegmentScorer`."""

    def run(self, pipeline: Pipeline) -> Generator[SegmentRef, None, None]:
        """Yields all segments, in the work's order unless they are of chunks. Closing it ends the pass."""

    def fetch(self, ref: SegmentRef) -> Iterable[Segment]:
        """The segments themselves, in this process."""

    def stage(self, staging: Staging, values: list[Any], nbytes: int) -> Future[StagedPart]:
        """Runs `staging` on the values of some `SegmentRef`s."""

    def submit(self, function: Any, *arguments: Any) -> Future[Any]:
        """Runs a function that reads or rewrites a part."""

    def score_again(self, recheck: Recheck) -> Recheck:
        """Scores a batch that a pass has scored already, while that pass goes on."""

    def finish_scoring(self) -> Scorer | None:
        """After the last pass. Returns the scorer if it has called the user's own model object."""

    def close(self) -> None:
        """Leaves the user's objects as they were."""
