"""What the loader asks of each kind of data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader

from ray_torchsource._loader.channel import Channel
from ray_torchsource._loader.log import say_once
from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.remote import Remote, Settings
from ray_torchsource._loader.state import UNKNOWN, Order, Place, Saved

# in_order is left on: a position means nothing if batches can overtake each other.
WORKER_SETTINGS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


@dataclass(frozen=True)
class Options:
    """The arguments of `setup_dataloader`, and two that only a framework sets."""

    uneven: str
    sharding: str
    seed: int | None
    remote_workers: int | None = None
    # Makes those workers of (dataset, count, settings). It is given only with `remote_workers`.
    make_remote: Callable[[Any, int, Settings], Remote] | None = None
    max_errors: int = 0
    mode: str = "train"
    # Each step runs a collective, so in evaluation too a short rank must take a filler step.
    steps_together: bool = False
    # Each batch is a run of the order, so that the ranks' batches, put end to end, are in that order.
    in_runs: bool = False

    @property
    def evaluates(self) -> bool:
        return self.mode == "eval"

    @property
    def refills(self) -> bool:
        """Whether, under `drop_last`, a batch repeats samples in place of its bad ones."""
        return not (self.evaluates and self.uneven == "auto")

    @property
    def has_fillers(self) -> bool:
        """Whether a rank that has no sample for a step takes that step with repeats."""
        if self.uneven == "auto":
            return self.steps_together or not self.evaluates
        return self.uneven != "exact"

    def remote_for(self, loader: DataLoader, dataset: Any, *, is_stream: bool) -> Remote | None:
        """The remote workers that serve `dataset` in place of the loader's own, if any were asked for."""
        if self.remote_workers is None or self.make_remote is None:
            return None
        settings = Settings(
            ahead=loader.prefetch_factor or 2,
            timeout=loader.timeout,
            pinned=loader.pin_memory,
            persistent=loader.persistent_workers,
            is_stream=is_stream,
        )
        return self.make_remote(dataset, self.remote_workers, settings)


class Piece(NamedTuple):
    """One step of a pass: a batch of `size` samples, or an error. `position` and `extra` are those after it.

    Errors travel as values, since a generator that raises cannot go on.
    """

    batch: Any = None
    size: int = 0
    position: int = 0
    repeated: int = 0
    error: Exception | None = None
    extra: int = 0
    loose: bool = False  # `batch` is a list of samples, held back to even out the ranks' last steps.
    mark: Any = None  # Where a stream's reader stood before this batch.
    indices: Any = None  # Of a map-style batch's samples.
    outputs: int = 0  # Batches that a subclass's `__iter__` has made from those after `position`.


class Pass(NamedTuple):
    """This rank's remaining steps, and the digest of what the epoch begins with."""

    pieces: Iterator[Piece]
    first: int
    follows_seed: bool = True  # Whether another seed could have given another order.


class Channels(NamedTuple):
    """How the ranks talk during a pass. Each is None where they do not."""

    lockstep: Channel | None = None  # All take part in each round.
    board: Channel | None = None  # For an `Agreement`.


class Source(Protocol):
    """A kind of data: map-style, or a stream."""

    order: Order
    already_split: bool

    def with_epochs(self) -> list[Any]:
        """The user's samplers and datasets that have a `set_epoch`."""

    def is_shared(self, ranks: Ranks) -> bool:
        """Whether all ranks make each pass, and so may wait for each other."""

    def needs_lockstep(self, ranks: Ranks) -> bool:
        """Whether the ranks talk during a pass."""

    def steps(self, ranks: Ranks) -> int:
        """This rank's batches in a whole epoch, or UNKNOWN."""

    def save(self, place: Place, seed: int, ranks: Ranks) -> dict[str, Any]:
        """Numbers that tell this data from other data, and those that a position depends on."""

    def restore(self, saved: Saved, ranks: Ranks) -> Place:
        """Checks a state against this data, and returns where to go on."""

    def lead(self, place: Place) -> Any:
        """On rank 0, before a pass: what the other ranks take over from it, such as its generators."""

    def follow(self, place: Place, lead: Any) -> None:
        """On the other ranks: takes over what rank 0's `lead` gave."""

    def describe(self, place: Place, seed: int, ranks: Ranks) -> tuple[dict[str, Any], Any]:
        """What must be equal on all ranks, and what `compare` needs."""

    def compare(self, contents: list[Any]) -> None:
        """Refuses ranks that hold different data."""

    def start(self, place: Place, seed: int, ranks: Ranks, channels: Channels) -> Pass:
        """Opens this rank's batches from `place` on."""


def unchanged(batch: Any) -> Any:
    return batch


def attempt(make: Callable[..., Any], *arguments: Any) -> tuple[Any, Exception | None]:
    """Returns a result and None, or None and an error."""
    try:
        return make(*arguments), None
    except StopIteration as stop:
        error = RuntimeError("A sample or the collate_fn raised StopIteration, which would end the epoch.")
        error.__cause__ = stop
        return None, error
    except Exception as error:
        return None, error


def length_of(value: Any) -> int:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return UNKNOWN


def count_steps(total: int, ranks: Ranks, uneven: str, batch_size: int, drop_last: bool) -> int:
    """This rank's batches, when `total` samples are dealt in turn."""
    if total == UNKNOWN:
        return UNKNOWN
    if uneven == "auto":
        uneven = "drop" if drop_last else "pad"
    like = {"exact": ranks.index, "pad": 0, "drop": ranks.count - 1}[uneven]
    share = len(range(like, total, ranks.count))
    return share // batch_size if drop_last else -(-share // batch_size)


def report_uneven(uneven: str, verb: str, amount: str) -> None:
    say_once(
        f'uneven="{uneven}" {verb} {amount} in this epoch, so that all ranks take the same number of steps. '
        + "loader.repeated counts the repeats in each batch. " * (verb == "repeats")
        + 'Pass uneven="exact" to get each sample once, in a loop with no collective per step.'
    )


def rebuild(loader: DataLoader, dataset: Any, **changes: Any) -> DataLoader:
    """A DataLoader with the user's workers, whose items are finished batches. `iterate` starts it."""
    arguments = {name: getattr(loader, name) for name in WORKER_SETTINGS} | changes
    return DataLoader(dataset, batch_size=None, collate_fn=unchanged, **arguments)


def iterate(
    loader: DataLoader, seed: int, start: Callable[[DataLoader], Iterator[Any]] = iter
) -> Iterator[Any]:
    """Starts a rebuilt loader. torch derives its workers' seeds from `seed`."""
    loader.generator = torch.Generator().manual_seed(seed)  # It leaves the global one untouched.
    try:
        return start(loader)
    finally:
        loader.generator = None  # torch cannot send one to a spawned process, as under ddp_spawn.
