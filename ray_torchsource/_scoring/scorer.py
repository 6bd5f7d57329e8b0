"""The one scorer, which `predict`, `BatchPredictor` and `TorchPredictor` all use."""

import contextlib
import copy
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self, TypeVar

import torch

from ray_torchsource._core.device import release_cached_memory
from ray_torchsource._core.errors import is_out_of_memory
from ray_torchsource._core.seeding import RandomStream, in_turn
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._core.tree import cast, copied, summary
from ray_torchsource._scoring.adapters.base import Adapter, Calling
from ray_torchsource._scoring.backend.backend import FLOAT32
from ray_torchsource._scoring.drift import Gap, gaps_between
from ray_torchsource._scoring.inputs import ATTENTION_MASK, Batch
from ray_torchsource._scoring.outputs import OutputKinds, Outputs, check_rows, name_outputs
from ray_torchsource._scoring.padding import PaddingWatch
from ray_torchsource._scoring.running import run_batches
from ray_torchsource._scoring.signatures import with_samples

logger = logging.getLogger(__name__)

ONE_ROW_IS_TOO_LARGE = "Even a single row does not fit, so a lower batch_size would not help."


class Raised:
    """Stands for the outputs of a batch on which the model or `postprocess` raised."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Divisible(Protocol):
    """A batch, with what it takes to make smaller batches of its rows."""

    @property
    def batch(self) -> Batch | None:
        """None for a mark between batches, which comes back in its place with empty outputs."""

    def __len__(self) -> int:
        """Its rows."""

    def split(self, cuts: Sequence[int]) -> Iterator[Self]:
        """The batches that begin at row 0 and at each of `cuts`."""


D = TypeVar("D", bound=Divisible)


class Ahead(Protocol):
    """An engine's way to call the model on later batches, while the scorer is at an earlier one."""

    @property
    def batch_bytes(self) -> float:
        """The most that suits it in a batch of the default size."""

    def answered(self, batches: Iterable[Batch | None], watch: Stopwatch) -> Iterator[Batch | None]:
        """The same batches in the same order, each with the model's output if that is made already."""


class Scorer:
    """A model of any kind, as a function from batches to named columns with an entry for each row.

    It moves each batch to the model's device, calls the adapter and `postprocess` without gradients, and
    copies the outputs back. Call it inside `adapter.opened()`.

    Args:
        adapter: The model, and how it is called.
        spares_batches: Leave each batch as it is, even if the model writes to its input.
        settles_doubts: As for `OutputKinds`.
    """

    def __init__(
        self, adapter: Adapter, *, spares_batches: bool = False, settles_doubts: bool = False
    ) -> None:
        self.adapter = adapter
        self.output_kinds = OutputKinds(settles_doubts=settles_doubts)
        self.input_names: tuple[str, ...] = ()
        # None until a batch with an attention mask has been scored.
        self.shows_padding: bool | None = False if adapter.sorts() else None
        self.has_scored = False
        self.ahead: Ahead | None = None
        self._calling = adapter.calling
        self._spares_batches = spares_batches
        self._rows_that_fit: int | None = None  # Since a batch ran out of memory.

    def identity(self) -> Any:
        """The object that decides the outputs, which `_store/identity` digests for a job's folder."""
        return self.adapter.identity()

    def tolerance(self) -> float:
        """How far one row's outputs can differ between two runs, as a share of the largest."""
        if self._calling.precision:  # Where a float's rounding moves an integer, all later layers see that.
            return 1e-1
        if self._calling.autocast or self.adapter.is_half_precision():
            return 5e-2
        return 1e-4 if self.adapter.device.type == "cpu" else 5e-3  # A GPU's convolutions round to TF32.

    def __call__(self, batch: Batch) -> Outputs | Raised:
        """The outputs of one batch, as it is."""
        (answer,) = self._run([batch], Stopwatch())
        return answer

    def model_alone(self, batch: Batch) -> Raised | None:
        """Calls the model on the CPU, for its layers to be watched."""
        prepared = self._prepared(batch)
        try:
            with torch.no_grad(), self.adapter.backend.running(self.adapter.modules):
                self.adapter(prepared)
        except Exception as error:
            return Raised(error)
        return None

    def gaps(self, row: Batch) -> list[Gap]:
        """Scores a batch of one row as the job does, and exactly. Neither call leaves a trace."""
        quick = self._aside(row, self._calling)
        with self.adapter.backend.computing_in(FLOAT32):
            exact = self._aside(row, replace(self._calling, autocast=None))
        if isinstance(quick, Raised) or isinstance(exact, Raised):
            return []
        return list(gaps_between(quick, exact))

    def _aside(self, batch: Batch, calling: Calling) -> Outputs | Raised:
        scorer = copy.copy(self)
        scorer._calling = calling
        scorer.output_kinds = copy.deepcopy(self.output_kinds)
        device = self.adapter.device
        devices = [] if device.type == "cpu" else [device]
        with in_turn(), torch.random.fork_rng(devices, device_type=device.type), RandomStream(0):
            return scorer(replace(batch, value=copied(batch.value)))

    def score(
        self,
        batches: Iterable[D],
        watch: Stopwatch,
        on_error: Callable[[Exception, Sequence[D]], None] | None = None,
    ) -> Iterator[tuple[D, Outputs | Raised]]:
        """Each batch with its outputs, in order. One that runs out of memory comes back in parts that fit.

        Args:
            batches: On a GPU it reads ahead in them.
            watch: Gets the time of the model and of the copies.
            on_error: Hears of an error that ends the scoring, and of the batches that were under way.
        """
        for divisible, answer in self._answers(batches, watch, on_error):
            rows = len(divisible)
            if not (isinstance(answer, Raised) and is_out_of_memory(answer.error)):
                yield divisible, answer
            elif rows <= 1:
                answer.error.add_note(ONE_ROW_IS_TOO_LARGE)
                yield divisible, answer
            else:
                answer.error.__traceback__ = None  # Its frames hold the batch's activations.
                release_cached_memory(self.adapter.device)
                has_failures = False
                for half in divisible.split([(rows + 1) // 2]):
                    for part, again in self.score([half], watch, on_error):
                        has_failures |= isinstance(again, Raised)
                        yield part, again
                if not has_failures:  # A row that fails even alone says nothing about the others.
                    self._halve(rows)

    def _halve(self, rows: int) -> None:
        """A batch of `rows` has run out of memory, and its halves have not."""
        if self._rows_that_fit is None:
            logger.warning(
                "A batch of %d rows ran out of memory, so batches are halved until they fit.", rows
            )
        self._rows_that_fit = min(self._rows_that_fit or rows, (rows + 1) // 2)

    def _answers(
        self,
        batches: Iterable[D],
        watch: Stopwatch,
        on_error: Callable[[Exception, Sequence[D]], None] | None,
    ) -> Iterator[tuple[D, Outputs | Raised]]:
        """Scores the batches, cut down to the rows that are known to fit."""
        under_way: deque[D] = deque()

        def fitting() -> Iterator[Batch | None]:
            for whole in batches:
                most = self._rows_that_fit or len(whole)
                parts = whole.split(range(most, len(whole), most)) if len(whole) > most else [whole]
                for part in parts:
                    under_way.append(part)
                    yield part.batch

        try:
            for answer in self._run(fitting(), watch, self.ahead):
                yield under_way.popleft(), answer
        except Exception as error:
            if on_error is not None:
                on_error(error, under_way)
            raise

    def _run(
        self, batches: Iterable[Batch | None], watch: Stopwatch, ahead: Ahead | None = None
    ) -> Iterator[Outputs | Raised]:
        held: deque[list[Any] | None] = deque()  # Samples stay here, while their batches go to the device.

        def prepared() -> Iterator[Batch | None]:
            for batch in batches:
                held.append(None if batch is None else batch.samples)
                yield batch and self._prepared(replace(batch, samples=None))

        def call(batch: Batch | None) -> Outputs | Raised:
            samples = held.popleft()
            return self._call(batch and replace(batch, samples=samples))

        return run_batches(
            call,
            prepared() if ahead is None else ahead.answered(prepared(), watch),
            self.adapter.device,
            autocast=self._calling.autocast,
            watch=watch,
            moves_batches=self.adapter.moves_batches,
        )

    def _prepared(self, batch: Batch) -> Batch:
        self.input_names = self.adapter.input_names(batch)
        if self._calling.dtype:
            batch = replace(batch, value=cast(batch.value, self._calling.dtype, "dtype"))
        fields = batch.fields()
        # Other fields need not go to the device.
        if self.input_names and fields and not self._calling.postprocess:
            needed = {name: fields[name] for name in self.input_names if name in fields}
            batch = replace(batch, value=needed, names=None)
        if self._spares_batches and self.adapter.device.type == "cpu":  # Another device gets a copy anyway.
            batch = replace(batch, value=copied(batch.value))
        return batch

    def _call(self, batch: Batch | None) -> Outputs | Raised:
        if batch is None:
            return {}
        padding = self._padding_watch(batch)
        try:
            output = self._model_output(batch, padding)
        except Exception as error:
            given = self._input_in_words(batch)
            error.add_note(f"The model's input was {given}. {self.adapter.input_arguments} shape it.")
            return Raised(error)
        if self._calling.postprocess:
            postprocess = with_samples(self._calling.postprocess, batch)
            try:
                with padding or contextlib.nullcontext():
                    output = postprocess(output, batch.value)
            except Exception as error:
                return Raised(error)
        outputs = name_outputs(output, kinds=self.output_kinds, one_row=batch.rows == 1)
        check_rows(outputs, batch.rows)
        if padding is not None:
            self.shows_padding = padding.shows_padding(outputs)
        self.has_scored = True
        return outputs

    def _model_output(self, batch: Batch, padding: PaddingWatch | None) -> Any:
        if batch.output is not None:
            return batch.output
        with (
            self.adapter.backend.running(self.adapter.modules),
            padding if padding and self.adapter.runs_users_code else contextlib.nullcontext(),
        ):
            return self.adapter(batch)

    def _padding_watch(self, batch: Batch) -> PaddingWatch | None:
        """For the first batch with an attention mask."""
        mask = (batch.fields() or {}).get(ATTENTION_MASK)
        if self.shows_padding is None and isinstance(mask, torch.Tensor) and mask.ndim == 2:
            return PaddingWatch(mask, watches_call=self.adapter.runs_users_code)
        return None

    def _input_in_words(self, batch: Batch) -> str:
        fields = batch.fields()
        if fields is None or not self.input_names:
            return summary(batch.value)
        return summary({name: fields.get(name) for name in self.input_names})
