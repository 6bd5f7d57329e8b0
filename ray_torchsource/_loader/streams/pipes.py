"""torch's `IterDataPipe`, split at its sharding filters."""

from collections.abc import Iterator
from typing import Any

from ray_torchsource._core.permutation import mix
from ray_torchsource._core.torch_compat.datapipes import (
    datapipe_branches,
    is_sharding_filter,
    keeps_every_nth,
)
from ray_torchsource._loader.source import unchanged
from ray_torchsource._loader.streams.base import Opening, Setting, Stream, Task
from ray_torchsource._loader.streams.dealer import Dealer, Prover
from ray_torchsource._loader.streams.plain import PlainStream, SelfShardingStream
from ray_torchsource._reading.streams import Shard, find_split, read_shard
from ray_torchsource._reading.streams.datapipes import seed_steps

_PLAIN_STEPS = frozenset(
    {
        "FileListerIterDataPipe",
        "IterableWrapperIterDataPipe",
        "ShardingFilterIterDataPipe",
        "ShufflerIterDataPipe",
    }
)


class PipeStream(Stream):
    """Every reader runs the steps before a filter, and shows digests of what they give."""

    def __init__(self, pipe: Any, *, already_split: bool) -> None:
        self.dataset = pipe
        self.already_split = already_split

    def open(self, task: Task, setting: Setting) -> Opening:
        steps = _steps(self.dataset)

        def samples() -> Iterator[Any]:
            share = read_shard(self.dataset, Shard(task.reader, task.readers, task.seed, task.epoch), "auto")
            filters = [step for step in steps if is_sharding_filter(step) and "source_datapipe" in vars(step)]
            for number, step in enumerate(filters if task.readers > 1 else ()):
                name = f"filter{number}" + f".{task.rank}" * self.already_split
                prover = Prover(name, task.readers, opening.proofs)
                seed = mix(task.epoch_seed, number, task.rank * self.already_split)
                copies = task.readers if keeps_every_nth(step) else 1
                own_seed = seed if _runs_users_code(step) else None
                dealer = Dealer(task.reader % copies, copies, prover, seed=own_seed)
                step.source_datapipe = _Proven(step, dealer)
            return share

        opening = Opening(samples, task.reader, follows_seed=_shuffles(steps))
        return opening


class _SeedsItsSteps(Stream):
    """A pipe without a filter on every branch is read as any other stream, but we seed its shuffles."""

    def open(self, task: Task, setting: Setting) -> Opening:
        opening = super().open(task, setting)  # type: ignore[safe-super]
        if (iterate := opening.samples) is not None:

            def samples() -> Iterator[Any]:
                seed_steps(self.dataset, Shard(0, 1, task.seed, task.epoch))
                return iterate()

            opening.samples = samples
            opening.follows_seed = _shuffles(_steps(self.dataset))
        return opening


class PlainPipe(_SeedsItsSteps, PlainStream):
    pass


class SelfShardingPipe(_SeedsItsSteps, SelfShardingStream):
    pass


def can_split(pipe: Any) -> bool:
    return find_split(pipe, "auto").max_shards != 1


class _Proven:
    """Stands between a filter and its input until the filter starts, and then leaves the user's pipe."""

    def __init__(self, step: Any, dealer: Dealer) -> None:
        source = step.source_datapipe
        self._step = step
        self._source: Any = source._source if isinstance(source, _Proven) else source
        self._dealer = dealer

    def __len__(self) -> int:
        return len(self._source)

    def __reduce__(self) -> tuple[Any, ...]:
        return unchanged, (self._source,)

    def __iter__(self) -> Iterator[Any]:
        self._step.source_datapipe = self._source
        # The dealer drops the others' items, so the filter gets each of ours as often as it has shards.
        return (item for item in self._dealer(self._source) for _ in range(self._dealer.copies))


def _steps(pipe: Any) -> list[Any]:
    return list({id(step): step for branch in datapipe_branches(pipe) for step in branch}.values())


def _runs_users_code(sharding_filter: Any) -> bool:
    """Whether a step before the filter may draw from the global generators."""
    steps = _steps(sharding_filter)
    for step in steps:
        is_of_a_list = type(getattr(step, "iterable", ())) in (list, tuple, range)
        if type(step).__name__ not in _PLAIN_STEPS or not is_of_a_list:
            return True
    return not steps


def _shuffles(steps: list[Any]) -> bool:
    return any(callable(getattr(type(step), "set_seed", None)) for step in steps)
