"""Streams that we know nothing about, but what they show as they run."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch.utils.data import ChainDataset, get_worker_info

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.torch_compat.hugging_face import reshuffles_safely
from ray_torchsource._core.torch_compat.web_dataset import with_one_node
from ray_torchsource._core.torch_compat.workers import EmulatedWorker, Replaced, worker_info_as
from ray_torchsource._loader.log import say_once
from ray_torchsource._loader.streams import unsplit
from ray_torchsource._loader.streams.base import (
    Asked,
    Form,
    Gate,
    Opening,
    Setting,
    Start,
    Stream,
    Task,
    tell_epoch,
)
from ray_torchsource._loader.streams.web_stages import seeded_inside


class _OpaqueStream(Stream):
    """What both ways of dividing an unknown stream have in common."""

    already_split = False

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._name = type(dataset).__name__

    def _opening(self, task: Task, setting: Setting, view: EmulatedWorker | None, **share: Any) -> Opening:
        def samples() -> Iterator[Any]:
            tell_epoch(self.dataset, task)
            return iter(setting.tap(self.dataset))

        def asked() -> Asked:
            if view is None:
                return setting.init
            return setting.init._replace(id="id" in view.asked, num_workers="num_workers" in view.asked)

        seeded = seeded_inside(self.dataset, task.epoch_seed, task.epoch)
        around = Replaced(worker_info_as(view), *with_one_node(), *seeded)
        return Opening(samples, around=around, asked=asked, follows_seed=bool(seeded), **share)

    def _view(self, task: Task, index: int, count: int) -> EmulatedWorker:
        # As in a DataLoader, `seed - id` is the same in all workers.
        return EmulatedWorker(index, count, (task.epoch_seed >> 2) + index, self.dataset)

    def _is_split_by_init_alone(
        self, starts: Sequence[Sequence[Start]], gather: Callable[[Any], list[Any]]
    ) -> bool:
        """Whether the worker_init_fn gave each worker a share, and the same on every rank.

        The streams are then copies, so opening them again loses nothing.
        """
        firsts = {tuple(start.first for start in rank) for rank in starts}
        if not (
            starts[0][0].sample
            and starts[0][0].asked.init_counted
            and len(firsts) == 1
            and len(set(firsts.pop())) > 1
        ):
            return False
        listings = gather(unsplit.listings(self.dataset))
        return all(theirs == listings[0] for theirs in listings)


class PlainStream(_OpaqueStream):
    """Every rank reads all of it, and keeps every n-th sample.

    One worker of each rank reads, unless the stream divides itself by `get_worker_info()`.
    """

    needs_gate = True
    _after_trial: int = Form.EVERY_WORKER

    def is_dealt_by_sample(self) -> bool:
        return True

    def open(self, task: Task, setting: Setting) -> Opening:
        if task.form == Form.SPLIT_BY_INIT:
            view = self._view(task, task.reader, task.readers)
            return self._opening(task, setting, view, shard=task.reader, splits_itself=True)
        share: dict[str, Any] = {"shard": task.worker, "copy": task.share, "copies": task.sharers}
        if setting.gate is None:
            return self._opening(
                task, setting, self._view(task, 0, 1) if get_worker_info() else None, **share
            )
        is_alone = task.form in (Form.ONE_READER, Form.NO_WORKER_INFO) or _chains_several_kinds(self.dataset)
        by_init = setting.init.init_counted or setting.init.init_changed
        if task.worker:
            if is_alone or not (by_init or setting.gate.splits()):
                return Opening(None, task.worker)
            view = self._view(task, task.worker, task.workers)
        elif task.form == Form.NO_WORKER_INFO:
            return self._opening(task, setting, None, is_on_trial=True, **share)
        elif is_alone:
            return self._opening(task, setting, self._view(task, 0, 1), **share)
        elif by_init:
            setting.gate.decide(splits=True)
            view = self._view(task, 0, task.workers)
        else:
            view = self._view(task, 0, task.workers)
            view.when_asked = partial(setting.gate.decide, splits=True)
            share["has_begun"] = partial(_close_gate, setting.gate, view)
        return self._opening(task, setting, view, splits_itself=True, **share)

    def revised(
        self, task: Task, starts: Sequence[Sequence[Start]], gather: Callable[[Any], list[Any]]
    ) -> int:
        if task.form == Form.SPLIT_BY_INIT:
            return task.form
        if any(rank[0].has_failed_trial for rank in starts):
            return self._after_trial
        if task.form == Form.UNKNOWN and (suspects := list(filter(_may_be_copies, starts))):
            return self._for_copies(suspects[0])
        if task.sharers > 1 and self._is_split_by_init_alone(starts, gather):
            return Form.SPLIT_BY_INIT
        if len(starts) > 1 and task.sharers > 1:
            self._check_ranks(starts)
        if task.sharers > 1 and task.share == 0:
            say_once(
                f"Every rank reads all of {self._name}, so each sample is read {task.sharers} times and used "
                "once. To read it once, have it shard itself by get_worker_info() and pass "
                'sharding="worker_info".'
            )
        return task.form

    def _for_copies(self, starts: Sequence[Start]) -> int:
        """One reader gets all of a stream that divides itself by the number of workers, or is shown none."""
        asked = starts[0].asked
        if asked.num_workers or asked.init_counted or not asked.id:
            return Form.ONE_READER
        are_equal = len({start.first for start in starts if start.first}) == 1 and any(starts[0].telling)
        self._after_trial = Form.ONE_READER if are_equal else Form.EVERY_WORKER
        return Form.NO_WORKER_INFO

    def _check_ranks(self, starts: Sequence[Sequence[Start]]) -> None:
        for copies in zip(*starts, strict=True):
            if len({(start.first, start.is_idle) for start in copies}) > 1:
                raise ranks_differ(self._name, "begins with other samples on one rank than on another")
            if copies[0].opaque:
                raise ranks_differ(self._name, "shows no value that could be compared")


class SelfShardingStream(_OpaqueStream):
    """`sharding="worker_info"`: `get_worker_info()` counts the workers of all ranks."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._is_checked = False

    def open(self, task: Task, setting: Setting) -> Opening:
        is_seen = task.readers > 1 or get_worker_info() is not None
        view = self._view(task, task.reader, task.readers) if is_seen else None
        return self._opening(task, setting, view, shard=task.reader, splits_itself=task.readers > 1)

    def revised(
        self, task: Task, starts: Sequence[Sequence[Start]], gather: Callable[[Any], list[Any]]
    ) -> int:
        if task.form == Form.UNKNOWN and len(starts) > 1 and self._is_split_by_init_alone(starts, gather):
            return Form.SPLIT_BY_INIT
        begun = [start for rank in starts for start in rank if start.first]
        unasked = [start.sample for start in begun if start.sample and not any(start.asked)]
        if len(set(unasked)) < len(unasked):
            raise ValueError(
                f'sharding="worker_info" was passed, but {self._name} gave a sample without reading '
                "get_worker_info().id, so every shard would repeat the same rows. Shard by that id in "
                "__iter__, or leave `sharding` out."
            )
        telling = [start.first for start in begun if any(start.telling)]
        if len(set(telling)) < len(telling):
            raise readers_are_copies(self._name)
        if len(starts) > 1 and not self._is_checked:
            divides = any(start.asked.num_workers for start in begun)
            unsplit.check(self.dataset, task.epoch_seed, gather, may_look=divides)
            self._is_checked = True
        return task.form


class UntouchedStream(Stream):
    """`sharding="none"`: iterated as a bare DataLoader would, in sight of the real ranks and workers."""

    already_split = True

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def open(self, task: Task, setting: Setting) -> Opening:
        def samples() -> Iterator[Any]:
            self._set_epoch(task)
            return iter(setting.tap(self.dataset))

        # The seed is the same on all ranks, since it may shuffle before they each take their share.
        around = Replaced(*seeded_inside(self.dataset, task.epoch_seed, task.epoch))
        return Opening(samples, task.worker, around=around)

    def before_workers(self, task: Task) -> None:
        # Hugging Face keeps its epoch in unlocked shared memory. Once it is set here, no worker writes to it.
        if is_instance(self.dataset, "datasets", "IterableDataset"):
            self._set_epoch(task)

    def revised(
        self, task: Task, starts: Sequence[Sequence[Start]], gather: Callable[[Any], list[Any]]
    ) -> int:
        firsts = [start.first for start in starts[0]]
        if len(firsts) > 1 and len(set(firsts)) == 1 and firsts[0]:
            say_once(
                f'With sharding="none", all workers of {type(self.dataset).__name__} begin with the same '
                "samples, so each sample may arrive once per worker. Shard by get_worker_info(), or use one "
                "worker."
            )
        return task.form

    def _set_epoch(self, task: Task) -> None:
        if not is_instance(self.dataset, "datasets", "IterableDataset"):
            tell_epoch(self.dataset, task)
        elif reshuffles_safely(self.dataset) and self.dataset.epoch != task.epoch:
            self.dataset.set_epoch(task.epoch)


def _close_gate(gate: Gate, view: EmulatedWorker) -> None:
    """After the first sample. If the stream has not asked, no other worker reads. It may yet ask later."""
    view.when_asked = None
    if not view.asked:
        gate.decide(splits=False)
        view.count = 1


def ranks_differ(name: str, how: str) -> ValueError:
    return ValueError(
        f"{name} {how}, so its readers cannot share it out: samples could be lost "
        'or repeated. If it takes its own share by rank, pass sharding="none". If it may skip samples, '
        "shuffles by the clock or takes them off a queue, have it shard itself by get_worker_info() and pass "
        'sharding="worker_info". Otherwise build it alike on all ranks, with sorted file lists and fixed '
        "seeds."
    )


def readers_are_copies(name: str) -> ValueError:
    return ValueError(
        f"Two workers have read the same samples from {name}, although it asks for get_worker_info(). Have "
        "each worker take its own share, as in files[info.id :: info.num_workers], or use one worker."
    )


def _may_be_copies(starts: Sequence[Start]) -> bool:
    """Whether one rank's workers begin alike, so that one reader is the safer way."""
    begun = [start for start in starts if start.sample]  # A reader that has gone on from a mark has none.
    if len(begun) < 2 or any(start.asked.init_cut for start in begun):
        return False
    if len({start.sample for start in begun}) < len(begun):
        return True
    if any(start.asked._replace(id=False) != Asked() for start in begun):
        return False
    # It may have asked for its id only to seed some noise.
    one, other = begun[:2]
    return any(t and a == b for t, a, b in zip(one.telling, one.fields, other.fields, strict=False))


def _chains_several_kinds(dataset: object) -> bool:
    """The first part may divide itself among the workers, and a later one not."""

    def kinds(part: Any) -> set[type]:
        is_chain = type(part) is ChainDataset and isinstance(part.datasets, list | tuple)
        return set().union(*map(kinds, part.datasets)) if is_chain else {type(part)}

    return len(kinds(dataset)) > 1
