"""The one thread that calls a GPU actor's model, while Ray's threads fetch blocks and send outputs.

    Ray's thread for call 1    fetch --+                  +-- send
    Ray's thread for call 2      fetch | --+              |          +-- send
    the model's thread                 block 1, block 2, ...

The blocks that are waiting go to the model as one stream. So the scorer, which reads ahead on a GPU, copies
the first batch of a block while the model is still on the block before.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

import pyarrow as pa

from ray_torchsource._core.timing import Stopwatch

if TYPE_CHECKING:
    from ray_torchsource._core.seeding import RandomStream  # It imports torch.

_TICK_SECONDS = 0.1


class LoadedModel(Protocol):
    """A model, as a function from blocks to their outputs."""

    def __call__(self, blocks: Iterator[pa.Table], watch: Stopwatch) -> Iterator[pa.Table | None]:
        """Yields each block's output tables, and then None. It may read ahead in `blocks`."""

    def note_sent(self, table: pa.Table) -> None:
        """Hears of each output table on the thread that gives it to Ray."""


class Output(NamedTuple):
    """A table of a block's outputs, or None after the last, and the seconds that it took."""

    table: pa.Table | None
    seconds: dict[str, float]


def outputs_of(model: LoadedModel, block: pa.Table, draws: "RandomStream") -> Generator[Output, None, None]:
    """Scores one block on this thread."""
    watch = Stopwatch()
    tables = model(iter([block]), watch)
    while True:
        with draws:
            table = next(tables)
        yield Output(table, watch.take())
        if table is None:
            return


@dataclass
class _Call:
    block: pa.Table
    draws: "RandomStream"
    answers: queue.Queue[Output | BaseException] = field(default_factory=lambda: queue.Queue(maxsize=2))
    has_left: bool = False

    def answer(self, answer: Output | BaseException) -> None:
        """Waits while Ray takes no more of this call's outputs, so that they do not pile up."""
        while not self.has_left:
            try:
                return self.answers.put(answer, timeout=_TICK_SECONDS)
            except queue.Full:
                continue


class ModelThread:
    """`loaded` gives the model. It is called on the model's thread, before each stream of blocks."""

    def __init__(self, loaded: Callable[[], LoadedModel]) -> None:
        self._loaded = loaded
        self._waiting: deque[_Call] = deque()
        self._has_arrived = threading.Condition()
        threading.Thread(target=self._run, name="rts-model", daemon=True).start()

    def outputs_of(self, block: pa.Table, draws: "RandomStream") -> Generator[Output, None, None]:
        """Has one block scored. Any number of threads may call this at once."""
        call = _Call(block, draws)
        with self._has_arrived:
            self._waiting.append(call)
            self._has_arrived.notify()
        try:
            while True:
                answer = call.answers.get()
                if isinstance(answer, BaseException):
                    raise answer
                yield answer
                if answer.table is None:
                    return
        finally:
            call.has_left = True

    def _run(self) -> None:
        while True:
            with self._has_arrived:
                self._has_arrived.wait_for(lambda: self._waiting)
            under_way = deque([self._waiting.popleft()])
            try:
                self._score_a_stream(under_way)
            except BaseException as error:
                # An error comes after the outputs of all earlier blocks, so the later ones are not at fault.
                under_way.popleft().answer(error)
                self._waiting.extendleft(reversed(under_way))

    def _score_a_stream(self, under_way: deque[_Call]) -> None:
        """Scores the call in `under_way`, and goes on with later ones for as long as they come in time."""

        def blocks() -> Iterator[pa.Table]:
            yield under_way[0].block
            while self._waiting:
                under_way.append(self._waiting.popleft())
                yield under_way[-1].block

        watch = Stopwatch()
        tables = self._loaded()(blocks(), watch)
        while under_way:
            call = under_way[0]
            with call.draws:
                table = next(tables)
            call.answer(Output(table, watch.take()))
            if table is None:
                under_way.popleft()
