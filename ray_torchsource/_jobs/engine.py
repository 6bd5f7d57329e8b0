"""What a job asks of the engine that runs it."""

from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from ray_torchsource._jobs.identifying import ModelFacts
from ray_torchsource._jobs.segments import Recheck, Segment
from ray_torchsource._jobs.staging import StagedPart, Staging
from ray_torchsource._jobs.survey import Inventory, Survey
from ray_torchsource._jobs.work import Work


class SegmentRef(NamedTuple):
    """Segments, or a reference to them. An `urgent` one may end the job, so its commit is awaited."""

    value: Any
    samples: int
    nbytes: int
    urgent: bool = False


class Engine(Protocol):
    """A job calls `describe_model` if it has a model, then `survey`, and then makes its passes."""

    on_ray: bool
    writers: int  # How many parts are staged at once.

    def describe_model(self) -> ModelFacts:
        """Builds the model, and calls nothing else of the user's."""

    def describe_called_model(self) -> ModelFacts | None:
        """The same again at the job's end, if the user's own model object was called, for a folder."""

    def survey(self, survey: Survey) -> Inventory:
        """Runs `survey` where the dataset can be built."""

    def refs(self, work: Work) -> Generator[SegmentRef, None, None]:
        """One pass, in the order of the work."""

    def segments(self, work: Work) -> Generator[Segment, None, None]:
        """The same, for a pass whose segments are looked at in this process."""

    def score_again(self, recheck: Recheck) -> Recheck:
        """Scores a batch that a pass has scored already, while that pass goes on."""

    def submit(self, function: Any, *arguments: Any) -> Future[Any]:
        """Runs a function that reads or rewrites a part."""

    def stage(self, staging: Staging, values: list[Any], nbytes: int) -> Future[StagedPart]:
        """Runs `staging` on the segments that these refs' values stand for."""

    def close(self) -> None:
        """Leaves the user's objects as they were."""
