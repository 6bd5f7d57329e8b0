"""Where a run stands in its datasets: stored in each checkpoint, and restored after a failure.

    driver    plans each dataset's course.
    worker    reads the last checkpoint's run record, and leaves its positions in a note.
    Ray       makes the shards. `Resumption.before` first applies that note to the datasets.
    worker    notes the rows that its loop has seen.
    report    each worker leaves a note of its progress. One with a checkpoint joins all into a record.

A note is an entry in the cluster's key-value store.
"""

import inspect
import json
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import ray.train
from ray.data import DataIterator, Dataset
from ray.train import Checkpoint

from ray_torchsource._ray import compat
from ray_torchsource._ray.checkpoint.files import Folder
from ray_torchsource._ray.checkpoint.layout import read_run_record, write_run_record
from ray_torchsource._ray.train.course import Course, reads_of
from ray_torchsource._ray.train.progress import Position, Progress, Snapshot, position_of


class Resumption:
    """Makes a run go on from the rows that its last checkpoint had seen."""

    def __init__(self, courses: Mapping[str, Course], *, has_preprocessor: bool) -> None:
        self.courses = courses
        self.has_preprocessor = has_preprocessor
        self.notes = f"run:{uuid.uuid4().hex}:"  # What the keys of this run's notes begin with.

    def around(self, loop: Callable[..., Any]) -> Callable[..., Any]:
        """The training loop, with the position restored before it and added to what it reports."""

        def resumed(*config: Any) -> Any:
            context = ray.train.get_context()
            worker = _Worker(
                self, ray.train.get_checkpoint(), context.get_world_rank(), context.get_world_size()
            )
            compat.watch_train_worker(worker.watched, worker.announce, worker.add_record)
            return loop(*config)

        resumed.__signature__ = inspect.signature(loop)  # type: ignore[attr-defined]
        resumed.__name__ = getattr(loop, "__name__", "loop")
        return resumed

    def before(self, configure: Callable[..., Any]) -> Callable[..., Any]:
        """`DataConfig.configure`, on datasets that stand where the checkpoint left them."""

        def restored(datasets: Mapping[str, Dataset], *args: Any, **kwargs: Any) -> Any:
            starts = json.loads(compat.recall(f"{self.notes}start") or "{}")
            for name in datasets.keys() & starts.keys():
                _restore_seeds(datasets[name], starts[name]["seeds"])
                if self.courses[name].is_shared:
                    self.courses[name].move(datasets[name].context, starts[name]["position"])
            return configure(datasets, *args, **kwargs)

        return restored

    def forget(self) -> None:
        compat.forget_notes(self.notes)


class _Worker:
    """One training worker's shards, and its progress in each.

    At each report it gathers all workers' progress, though only some of them may have a checkpoint.
    """

    def __init__(self, run: Resumption, last: Checkpoint | None, rank: int, workers: int) -> None:
        self.run = run
        self.rank = rank
        self.workers = workers
        self.seeds: dict[str, list[int]] = {}
        self.starts: dict[str, Position] = {}
        record = read_run_record(Folder.at(last.path, last.filesystem)) if last else {}
        for name, course in run.courses.items():
            saved = record.get("datasets", {}).get(name)
            self.seeds[name] = saved["seeds"] if saved else course.seeds
            self.starts[name] = course.start(name, saved, rank)
        self.progress = {name: Progress(start) for name, start in self.starts.items()}
        self._shards: dict[str, DataIterator] = {}
        self._count = 0  # Of its reports.
        self._snapshots: dict[str, Snapshot] = {}
        for count in range(2):  # Notes from before a failure.
            compat.note(self._key(rank, count), None)
        # Any worker may be the first to ask for a shard, and all agree on what a shared dataset needs.
        starts = {name: {"seeds": self.seeds[name], "position": self.starts[name]} for name in run.courses}
        compat.note(f"{run.notes}start", json.dumps(starts).encode())

    def watched(self, name: str, shard: DataIterator) -> DataIterator:
        if name not in self._shards:
            course = self.run.courses[name]
            if not course.is_shared:  # This worker runs a copy of the dataset by itself.
                course.move(shard.get_context(), self.starts[name])
            self._shards[name] = self.progress[name].watch(shard)
        return self._shards[name]

    def announce(self) -> None:
        """Called as this worker enters a report."""
        self._count += 1
        self._snapshots = {name: progress.snapshot() for name, progress in self.progress.items()}
        note = {"count": self._count, "snapshots": self._snapshots}
        if self.workers > 1:
            compat.note(self._key(self.rank, self._count), json.dumps(note).encode())

    def add_record(self, checkpoint: Checkpoint) -> None:
        """Called once the workers have met in that report, and before the checkpoint is uploaded."""
        by_rank = [self._snapshots_of(rank) for rank in range(self.workers)]
        entries = {}
        for name, course in self.run.courses.items():
            snapshots = [of_rank[name] for of_rank in by_rank]
            if course.is_shared:
                positions = [position_of(snapshots)]
            else:
                positions = [position_of([snapshot]) for snapshot in snapshots]
            entries[name] = course.entry(self.seeds[name], positions)
        record = {"datasets": entries, "has_preprocessor": self.run.has_preprocessor}
        write_run_record(Folder.at(checkpoint.path, checkpoint.filesystem), record)

    def _snapshots_of(self, rank: int) -> dict[str, Snapshot]:
        if rank == self.rank:
            return self._snapshots
        note = json.loads(compat.recall(self._key(rank, self._count)) or "{}")
        if note.get("count") == self._count:
            return note["snapshots"]
        # Ray lets a report go ahead without a worker that was preempted. Its rows count as unseen.
        return {name: own | {"seen": []} for name, own in self._snapshots.items()}

    def _key(self, rank: int, count: int) -> str:
        # A worker without a checkpoint can be one report ahead, and must not overwrite what is still needed.
        return f"{self.run.notes}{rank}:{count % 2}"


def _restore_seeds(data: Dataset, seeds: list[int]) -> None:
    for read, seed in zip(reads_of(data), seeds, strict=False):
        if read._options.seed is None:
            read._seed = seed
