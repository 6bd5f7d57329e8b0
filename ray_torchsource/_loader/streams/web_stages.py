"""The stages of a WebDataset, with seeds in place of the clock."""

import copy
import random
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.held import held
from ray_torchsource._core.permutation import mix


def is_pipeline(value: object) -> bool:
    """False for a subclass with an `__iter__` of its own."""
    iterate = getattr(type(value), "__iter__", None)
    return is_instance(value, "webdataset", "DataPipeline") and iterate.__module__ == "webdataset.pipeline"  # type: ignore[union-attr]


def name_of(stage: Any) -> str:
    """Such as "_shuffle" or "split_by_worker" for one of WebDataset's own stages, and "" for any other."""
    function = getattr(stage, "f", stage)
    named = function if hasattr(function, "__name__") else type(function)
    return named.__name__ if getattr(named, "__module__", "").startswith("webdataset.") else ""


def flat_stages(pipeline: Any) -> list[Any]:
    """With the stages of a pipeline that is its first, unless that one repeats."""
    first, *rest = pipeline.pipeline
    is_plain = is_pipeline(first) and first.repetitions == 1
    return [*flat_stages(first), *rest] if is_plain else [first, *rest]


def shuffles(stages: list[Any]) -> bool:
    return any("shuffle" in name_of(stage) or name_of(stage) == "ResampledShards" for stage in stages)


def seeded(pipeline: Any, stages: list[Any], seed: int, epoch: int) -> list[Any]:
    """Copies of the stages that draw only from `seed`. A shuffle that the user has seeded stays as it is."""
    # A WebDataset draws a seed for its shuffle of files when it is built, which a new process draws anew.
    built_in = getattr(pipeline, "seed", None)
    return [_seeded(stage, mix(seed, number), epoch, built_in) for number, stage in enumerate(stages)]


def seeded_inside(dataset: object, seed: int, epoch: int) -> list[tuple[object, str, object]]:
    """For `Replaced`: seeds each WebDataset that `dataset` is or holds."""
    if "webdataset" not in sys.modules:
        return []
    found = [dataset, *(value for _, value, _ in held(dataset))]
    pipelines = [value for value in found if is_instance(value, "webdataset", "DataPipeline")]
    return [
        (pipeline, "pipeline", seeded(pipeline, pipeline.pipeline, mix(seed, number), epoch))  # type: ignore[attr-defined]
        for number, pipeline in enumerate(pipelines)
        if shuffles(pipeline.pipeline)  # type: ignore[attr-defined]
    ]


def _seeded(stage: Any, seed: int, epoch: int, built_in: Any) -> Any:
    name = name_of(stage)
    if name == "ResampledShards" and not stage.deterministic:
        return _Resampled(stage, seed)
    if name == "_shuffle":
        own = stage.kw.get("seed")
        if own is not None and own is not built_in:
            return stage
        stage = copy.copy(stage)
        # One generator for the whole pass, so that a pipeline that repeats shuffles anew each time.
        stage.kw = stage.kw | {"seed": None, "rng": random.Random(seed)}
    elif name in ("detshuffle", "ResampledShards"):
        stage = copy.copy(stage)
        stage.epoch = epoch - 1  # It counts one up before each use.
        if stage.seed is built_in:
            stage.seed = seed
    elif name == "SimpleShardList" and isinstance(stage.seed, float):  # `seed=True` becomes the time.
        stage = copy.copy(stage)
        stage.seed = seed
    return stage


class _Resampled:
    """Draws files with replacement, and others in each worker, as `ResampledShards` does by the clock."""

    def __init__(self, stage: Any, seed: int) -> None:
        self._stage = stage
        self._seed = seed
        self._generator: random.Random | None = None

    def __call__(self) -> Iterator[dict[str, str]]:
        if self._generator is None:
            rank = sys.modules["webdataset.utils"].pytorch_worker_info()[0]
            worker = get_worker_info()
            self._generator = random.Random(mix(self._seed, rank, worker.id if worker else 0))
        for _ in range(self._stage.nshards):
            yield {"url": self._generator.choice(self._stage.urls)}
