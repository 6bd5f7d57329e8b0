"""Scoring several batches at once, each on its share of the cores.

Threads that split one layer wait for each other at its end, and for Python between two layers. Threads that
each have a batch of their own never wait. They are the model's *replicas*, and all call the same module, so
they share its weights.

Only the call of the model runs ahead. `postprocess` and all else stay in the job's thread, in order. Since
the model cannot tell, an output that is in any doubt is dropped, and the job's thread calls the model again.
"""

import contextlib
import math
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn.parameter import is_lazy

from ray_torchsource._core.cores import cores, spare_memory
from ray_torchsource._core.errors import is_out_of_memory
from ray_torchsource._core.seeding import DrawWatch
from ray_torchsource._core.system import at_fork
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._core.torch_compat.models import has_thread_settings, state_of
from ray_torchsource._core.tree import copied
from ray_torchsource._jobs.local.threads import ThreadShare
from ray_torchsource._reading.basket import sample_bytes
from ray_torchsource._scoring.adapters.module import Forward
from ray_torchsource._scoring.backend.products import PackedProducts, float_product
from ray_torchsource._scoring.inputs import Batch
from ray_torchsource._scoring.process import BATCH_BYTES_PER_THREAD, resident_bytes
from ray_torchsource._scoring.running import name_the_batch
from ray_torchsource._scoring.scorer import Scorer

MOST_REPLICAS = 8  # They share Python's lock, which each holds for a few percent of its time.
_LEAST_WEIGHTS = 2**20  # A smaller model's batch is mostly Python.
_BATCHES_EACH = 2  # Under way for each replica, so that none waits for a slower one.
_MOST_PACKED_BYTES = 2**30

_under_way: weakref.WeakSet[Future[Batch]] = weakref.WeakSet()
# A worker that is forked in the middle of a kernel would inherit the locks that it holds.
at_fork(before=lambda: wait([future for future in _under_way if not future.done()]))


def count_replicas(*, threads: int, batches: int | None, spare_bytes: float, batch_bytes: float) -> int:
    """The most that divide the threads about evenly, have work, and leave half of the spare memory.

    Args:
        threads: All that the model may use.
        batches: In the pass, if that is known.
        spare_bytes: Of memory.
        batch_bytes: What the model takes while it scores one batch.
    """
    most = min(MOST_REPLICAS, threads, int(spare_bytes / 2 / max(batch_bytes, 1)))
    if batches is not None:
        most = min(most, batches // _BATCHES_EACH)
    return next((count for count in range(most, 1, -1) if threads % count <= threads // 8), 1)


class _Waiting(NamedTuple):
    """A batch, and its copy with the model's output if a replica has been given it."""

    batch: Batch | None
    answered: Future[Batch] | None = None

    @property
    def is_done(self) -> bool:
        return self.answered is None or self.answered.done()


class Replicas:
    """The replicas of one pass, as the scorer's `Ahead`. They start once one batch has been scored.

    Args:
        scorer: Of a model that is open.
        share: Of torch's threads. It is told how many replicas there are.
        rows: In the pass, if that is known.
    """

    def __init__(self, scorer: Scorer, share: ThreadShare, rows: int | None) -> None:
        self._scorer = scorer
        self._share = share
        self._rows = rows
        self._layers = [layer for module in scorer.adapter.modules() for layer in module.modules()]
        self._is_allowed = share.total > 1 and _gains(scorer) and _cannot_tell(scorer)
        self._state = state_of(self._layers) if self._is_allowed else None
        self._spare_bytes = 0.0
        self._growth: float | None = None  # The memory that the model takes for each byte of a batch.
        self._largest_batch = 0  # In bytes.
        self._pool: ThreadPoolExecutor | None = None

    @property
    def batch_bytes(self) -> float:
        if not self._is_allowed:
            return math.inf
        return BATCH_BYTES_PER_THREAD * math.ceil(self._share.total / MOST_REPLICAS)

    def answered(self, batches: Iterable[Batch | None], watch: Stopwatch) -> Iterator[Batch | None]:
        waiting: deque[_Waiting] = deque()
        try:
            for batch in batches:
                if self._is_allowed and self._growth is None and batch is not None:
                    yield from self._watched(batch)
                    continue
                waiting.append(self._submitted(batch))
                while waiting and (waiting[0].is_done or self._is_full(waiting)):
                    yield self._collected(waiting.popleft(), watch)
        except Exception:  # The batches before the error are scored, as they would be without replicas.
            yield from (self._collected(ahead, watch) for ahead in waiting)
            raise
        while waiting:
            yield self._collected(waiting.popleft(), watch)

    def close(self) -> None:
        """The job's thread scores all further batches."""
        self._is_allowed = False
        self._resize(1)
        self._scorer.adapter.backend.product = float_product

    def _watched(self, batch: Batch) -> Iterator[Batch]:
        """Leaves a batch to the job's thread, and sees what that takes."""
        draws = DrawWatch()
        resident = resident_bytes()
        nbytes = sample_bytes(batch.value)
        yield batch
        if draws.drawn() or self._has_changed():
            self.close()
        elif self._scorer.has_scored:
            self._growth = (resident_bytes() - resident) / nbytes
            # Other ranks on this machine have the other cores, and as much of its memory.
            self._spare_bytes = (spare_memory() or 0) * min(1, self._share.total / cores())
            # Nothing but the model's code reaches its weights, and `_has_changed` is asked after each batch.
            room = min(_MOST_PACKED_BYTES, self._spare_bytes / 4)
            self._scorer.adapter.backend.product = PackedProducts(
                self._scorer.adapter.model.parameters(), room
            )

    def _has_changed(self) -> bool:
        """Whether the user's other code has given the model a hook or other weights."""
        return has_thread_settings() or state_of(self._layers) != self._state

    def _is_full(self, waiting: deque[_Waiting]) -> bool:
        most = _BATCHES_EACH * self._share.replicas
        return sum(ahead.answered is not None for ahead in waiting) >= most or len(waiting) >= 4 * most

    def _submitted(self, batch: Batch | None) -> _Waiting:
        if batch is not None and self._is_allowed:
            self._make_room_for(batch)
        if batch is None or self._pool is None:
            return _Waiting(batch)
        answered = self._pool.submit(self._call, batch, torch.get_num_threads())
        _under_way.add(answered)
        return _Waiting(batch, answered)

    def _make_room_for(self, batch: Batch) -> None:
        """The first batch decides the count of replicas. A larger one may lower it."""
        nbytes = sample_bytes(batch.value)
        if nbytes <= self._largest_batch:
            return
        is_first = self._pool is None
        self._largest_batch = nbytes
        count = count_replicas(
            threads=self._share.total,
            batches=self._rows // batch.rows if is_first and self._rows is not None else None,
            spare_bytes=self._spare_bytes,
            batch_bytes=nbytes * (self._growth or 0),
        )
        if count == 1:
            self.close()
        elif is_first or count < self._share.replicas:
            self._resize(count)

    def _resize(self, count: int) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self._pool = ThreadPoolExecutor(count, "rts-replica") if count > 1 else None
        self._share.divide(count)

    @name_the_batch
    def _call(self, inputs: Batch, threads: int) -> Batch:
        """In a replica's thread. The model gets a copy, since it may write to its input."""
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        adapter = self._scorer.adapter
        own = replace(inputs, value=copied(inputs.value))
        with torch.no_grad(), adapter.backend.running(adapter.modules):
            return replace(own, output=adapter(own))

    def _collected(self, ahead: _Waiting, watch: Stopwatch) -> Batch | None:
        if ahead.answered is None or not self._is_allowed or ahead.answered.cancelled():
            return ahead.batch
        with watch.phase("model"):
            error = ahead.answered.exception()
        if self._has_changed() or (isinstance(error, Exception) and is_out_of_memory(error)):
            self.close()
            return ahead.batch
        return ahead.answered.result() if error is None else ahead.batch


def _gains(scorer: Scorer) -> bool:
    """Whether it is a plain module on the CPU, and large enough."""
    adapter = scorer.adapter
    if type(adapter) is not Forward or adapter.device.type != "cpu" or adapter.calling.autocast:
        return False
    weights = sum(weight.numel() for weight in adapter.model.parameters() if not is_lazy(weight))
    return weights >= _LEAST_WEIGHTS and spare_memory() is not None


def _cannot_tell(scorer: Scorer) -> bool:
    return isinstance(scorer.adapter, Forward) and scorer.adapter.is_fixed()


@contextlib.contextmanager
def replicated(scorer: Scorer, share: ThreadShare, rows: int | None) -> Iterator[None]:
    """Inside, the scorer has replicas, if its model allows them and the job gains from them."""
    replicas = Replicas(scorer, share, rows)
    scorer.ahead = replicas
    try:
        yield
    finally:
        scorer.ahead = None
        replicas.close()
