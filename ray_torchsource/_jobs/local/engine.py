"""The local engine's side of a job. It imports no Ray."""

import contextlib
import multiprocessing
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from typing import Any

from ray_torchsource._datasets.factory import Factory
from ray_torchsource._datasets.kinds import is_factory
from ray_torchsource._datasets.streams import Shard
from ray_torchsource._datasets.streams.disjoint import Heads, compare_shards
from ray_torchsource._datasets.streams.seeded import Draws
from ray_torchsource._jobs.folder.folder import Folder
from ray_torchsource._jobs.local.fetching import NOWHERE, Indexed, Shared, Streamed
from ray_torchsource._jobs.local.parcel import Parcel, Trays
from ray_torchsource._jobs.local.threads import sharing_cores
from ray_torchsource._jobs.local.workers import CONTEXT, PREFETCHED, Workers, cores
from ray_torchsource._jobs.pieces import Piece
from ray_torchsource._jobs.preparing import preparer_for
from ray_torchsource._jobs.scoring import PieceScorer
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.staging import Receipt, Staging
from ray_torchsource._jobs.work import Work, survey_of
from ray_torchsource._jobs.writing import Payload, in_a_thread
from ray_torchsource._scoring.process import keep_freed_memory

_MOST_WORKERS = 32


class LocalEngine:
    on_ray, writers = False, 2

    def __init__(self, job: Job, folder: Folder) -> None:
        self._job, self._folder, self._draws = job, folder, Draws()
        self._factory = Factory(job.data if is_factory(job.data) else lambda: job.data)

    def survey(self) -> Work:
        job, options = self._job, self._job.options
        work, self._dataset = survey_of(job, self._factory, self._folder)()
        if (work.shards or 1) > 1 and options.verify:
            heads = Heads(self._factory.build, options.sharding, by_factory=self._factory.takes_shard)
            split, _, self._draws = compare_shards(
                heads, work.name, work.split, Shard(0, work.shards or 1, epoch=options.epoch)
            )
            work = replace(work, split=split, shards=1 if split.max_shards == 1 else work.shards)
        return work

    def submit(self, function: Any, *arguments: Any) -> Future[Any]:
        return in_a_thread(function, arguments)

    def stage(self, staging: Staging, values: list[Any], nbytes: int) -> Future[Receipt]:
        return in_a_thread(staging, values)

    def payloads(self, work: Work) -> Generator[Payload, None, None]:
        job, failed = self._job, 0
        count = min(cores(), _MOST_WORKERS) if job.num_workers is None else job.num_workers
        count = (
            0 if multiprocessing.current_process().daemon else count
        )  # Such a process can have no children.
        with contextlib.ExitStack() as stack:
            scorer = None
            if job.batching is not None:
                scorer = PieceScorer(job)
                stack.callback(scorer.model.give_back)
                job = replace(job, batching=replace(job.batching, on_gpu=scorer.model.device.type != "cpu"))
            keep_freed_memory()
            stack.callback(keep_freed_memory, False)
            preparer = preparer_for(job, work, self._folder.finished.keys)
            trays = Trays(count * (CONTEXT.get_start_method() == "fork"), PREFETCHED + 1)
            shared = Shared(preparer, CONTEXT.RawArray("q", max(1, count)), CONTEXT.RawValue("b", 1), trays)
            read = self._stream if work.length is None else self._indexed
            parcels = stack.enter_context(closing(read(Workers(shared, job.worker_init_fn), shared, count)))
            pinned = scorer is not None and scorer.model.device.type == "cuda"
            pieces: Iterator[Piece] = (
                piece for parcel in parcels for piece in trays.open(parcel, pinned=pinned)
            )
            if scorer is not None:
                pieces = scorer.score(
                    stack.enter_context(closing(sharing_cores(pieces))) if count else pieces
                )
            for piece in pieces:
                failed += len(piece.failed)
                shared.sorts.value = scorer is None or scorer.sorts is not False
                is_fatal = failed > job.options.max_errors or any(f.ends_stream for f in piece.failed)
                yield Payload(
                    piece,
                    len(piece),
                    piece.nbytes,
                    urgent=is_fatal or (bool(piece.probes) and not piece.rows),
                )
                if is_fatal:
                    return

    def _indexed(self, workers: Workers, shared: Shared, count: int) -> Generator[Parcel, None, None]:
        """The probes come first, from one worker, and show how many samples suit a parcel."""
        work, reached, size = shared.preparer.work, 0, max(1, shared.preparer.work.probes)
        starts = 0

        def rest() -> tuple[Indexed, Iterator[range]]:
            nonlocal starts
            shared.careful_until, starts = (
                (reached + size * count * (PREFETCHED + 1)) * bool(starts),
                starts + 1,
            )
            return Indexed(self._dataset, shared), (
                range(at, min(at + size, end)) for at in range(reached, end, size)
            )

        for end in work.probes, len(work.indices):
            parcel, starts = None, 0
            for parcel in (
                workers.parcels(min(count, -(-(end - reached) // size)), rest) if end > reached else ()
            ):
                reached = parcel.end
                yield parcel
            size = (parcel and parcel.rows) or getattr(self._job.batching, "batch_size", None) or size

    def _stream(self, workers: Workers, shared: Shared, count: int) -> Generator[Parcel, None, None]:
        reached = dict.fromkeys(range(shared.preparer.work.shards or 1), 0)
        count = min(count, 1 if self._job.limit else len(reached))  # A limit takes the first rows.

        def rest() -> tuple[Streamed, None]:
            return Streamed(self._dataset, self._factory, self._draws, shared, dict(reached)), None

        for parcel in workers.parcels(count, rest):
            reached[parcel.shard] = parcel.end
            if parcel.end == NOWHERE:
                del reached[parcel.shard]
            yield parcel
