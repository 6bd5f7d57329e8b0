"""WebDataset's `WebLoader`: a DataLoader, and stages that run on its batches in the rank's own process."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from ray_torchsource._core.permutation import mix
from ray_torchsource._loader.source import Options
from ray_torchsource._loader.streams.base import Opening, Setting, Stream, Task
from ray_torchsource._loader.streams.web_stages import is_pipeline, seeded


def inner_loader(loader: Any) -> DataLoader | None:
    """None for anything but a WebLoader."""
    first = loader.pipeline[0] if is_pipeline(loader) and loader.pipeline else None
    return first if isinstance(first, DataLoader) else None


def is_bare(loader: Any) -> bool:
    """Whether it gives just its DataLoader's batches."""
    return len(loader.pipeline) == 1 and loader.repetitions == 1


class WebLoaderStream(Stream):
    """A loader of ours gives this rank's share to the stages. What they make of it is the rank's own."""

    already_split = True

    def __init__(self, loader: Any, options: Options, nested: Callable[[DataLoader, Options], Any]) -> None:
        self.dataset = loader
        self._options = replace(options, uneven="exact")
        self._nested = nested
        self._inner: tuple[int, Any] | None = None  # It is kept, since its workers may be persistent.

    def pass_on(self, task: Task) -> None:
        """The inner loader does."""

    def open(self, task: Task, setting: Setting) -> Opening:
        first, *stages = self.dataset.pipeline
        if self._inner is None or self._inner[0] != task.seed:
            self._inner = task.seed, self._nested(first, replace(self._options, seed=task.seed))
        inner, rounds = self._inner[1], [0]

        def batches() -> Iterator[Any]:
            """`with_epoch` and `repeat` go through the DataLoader more than once in a pass."""
            inner.set_epoch(task.epoch if not rounds[0] else mix(task.epoch, rounds[0]) >> 33)
            rounds[0] += 1
            return iter(inner)

        pipeline = copy.copy(self.dataset)
        pipeline.pipeline = [
            batches,
            *seeded(self.dataset, stages, mix(task.epoch_seed, task.rank), task.epoch),
        ]
        return Opening(lambda: iter(pipeline), 0)
