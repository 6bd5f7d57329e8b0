"""The loader that users hold: it counts epochs and batches, and leaves the data to a source."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.distributed import ProcessGroup

from ray_torchsource._core.checks import whole_number
from ray_torchsource._core.torch_compat.launchers import prefetching_trainer_epoch
from ray_torchsource._loader import sources, subclasses
from ray_torchsource._loader.frameworks import hooks
from ray_torchsource._loader.frameworks.skipping import refuse_rebuilding
from ray_torchsource._loader.frameworks.ties import Ties
from ray_torchsource._loader.memory import Memory
from ray_torchsource._loader.opening import Opener
from ray_torchsource._loader.passes import Batches, Progress, Reading, Step, on_device
from ray_torchsource._loader.seeds import Seed
from ray_torchsource._loader.source import Options, Piece, Source
from ray_torchsource._loader.state import UNKNOWN, VERSION, Place, Saved, check_data, read
from ray_torchsource._loader.views import SamplerView

# More than these in a row, and `next(iter(loader))` is how the script reads, so it must get new batches.
_FREE_PEEKS = 2
# After so many passes inside an open one, with no batch of its own between them, that one is given up.
_MOST_INNER_PASSES = 2
# An iterator that was advanced by hand no further than this is given up after one.
_MOST_WARM_UP_STEPS = 4
_OWN_ATTRIBUTES = ("repeated", "indices")


class Loader:
    """What `setup_dataloader` returns. Each pass over it is the next epoch.

    It has the attributes of the loader that it was made from, and assigning to one assigns to that loader's.
    Two more describe the current batch. `repeated` says how many samples at its end are repeats. `indices`
    lists its samples' indices in a map-style dataset, and is None for a stream.

    Args:
        loader, options, device, group: What `setup_dataloader` was given, once it has checked them.
    """

    def __init__(
        self, loader: Any, options: Options, device: str | torch.device | None, group: ProcessGroup | None
    ) -> None:
        self._original = loader
        self._options = options
        self._device = device
        self._group = group
        self._seed = Seed(loader, options)
        self._opener = Opener(options, self._seed, group)
        self._memory = Memory()
        self._ties = Ties()
        self._open: list[Progress] = []
        self._peeks = 0
        self._last_epoch: int | None = None
        # The latest source, the version that it deals by, and the DataLoader's settings when it was made.
        self._made: tuple[Source, int, list[Any]] | None = None
        self._loaded: tuple[Saved, Place] | None = None  # The latest state, and where it goes on.
        self._now: Progress
        self._move_to(Place())

    def __getattr__(self, name: str) -> Any:
        return hooks.attribute(self, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """All that a stock `Accelerator.prepare` asks of the loader is whether it is a DataLoader."""
        hooks.notice_prepare(self)
        return type(self)

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name.startswith("_") or name in _OWN_ATTRIBUTES or not hasattr(self._original, name)
        object.__setattr__(self, name, value) if is_ours else setattr(self._original, name, value)

    def __getstate__(self) -> dict[str, Any]:
        self._follow_users_epoch()
        return vars(self) | {"_open": [], "_now": replace(self._now, is_open=False, has_met=False)}

    @property
    def dataset(self) -> Any:
        refuse_rebuilding()
        return sources.dataset_of(self._original)

    @property
    def batch_size(self) -> int | None:
        return getattr(self._original, "batch_size", None)

    @property
    def sampler(self) -> SamplerView:
        """The loader's sampler, whose `set_epoch` is this loader's."""
        return SamplerView(getattr(self._original, "sampler", None), self.set_epoch)

    def __repr__(self) -> str:
        place = self._now.place()
        return f"Loader({type(self.dataset).__name__}, epoch={place.epoch}, position={place.position})"

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        if (steps := hooks.length(self)) == UNKNOWN:
            raise TypeError(
                "This loader has no len(): its number of batches is known only once they are read."
            )
        return steps

    def __iter__(self) -> Iterator[Any]:
        # Nothing happens until the first batch is asked for. Lightning calls iter() just to check.
        return Batches(hooks.pieces(self))

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass epoch `epoch`. A position just restored within that epoch is kept.

        Args:
            epoch: A whole number, from 0. With mode="eval" it changes nothing.
        """
        epoch = whole_number("epoch", epoch, minimum=0)
        if not self._options.evaluates and hooks.takes_epoch(self):
            self._go_to_epoch(epoch)
            self._memory.epochs.take_note(overrules=True)

    def state_dict(self) -> dict[str, Any]:
        """Integers and strings that say where the loader stands, after its last batch."""
        if not self._now.taken:
            self._follow_users_epoch()
        place = self._now.place()
        source = self._now.source if self._now.taken else self._source_at(place)
        seed = self._opener.own_seed(source)
        fields = source.save(place, seed, self._opener.ranks())
        if outputs := self._now.outputs if self._now.taken else self._outputs_before(self._now.start):
            fields |= {"outputs": outputs, "outputs_on": self._opener.ranks().count}
        return {"version": VERSION, **vars(place), "seed": seed, **fields}

    def load_state_dict(self, state: Mapping[str, Any], verify: bool = True) -> None:
        """Makes the next pass go on from a saved position.

        Args:
            state: What `state_dict()` gave. One rank's serves all ranks.
            verify: False is your word that the samples are the same but for a transform, and compares none.
        """
        saved = read(state, verify=verify)
        if self._options.seed is not None:
            check_data(saved, {"seed": self._options.seed})
        if "outputs" in saved.fields:
            check_data(saved, {"outputs_on": self._opener.ranks().count})
        source = self._source_at(saved.place, restores=False)
        self._memory.epochs.take_note(overrules=True)
        place = source.restore(saved, self._opener.ranks())
        self._memory.epochs.take_note()
        self._loaded = saved, place
        for progress in self._open:
            progress.is_ended = True
        self._seed.value = saved.seed
        self._peeks = 0
        self._move_to(place)

    def _pass(self, reading: Reading) -> Iterator[Piece]:
        outer = self._now if self._now.is_under_way else None
        if self._follow_users_epoch() and self._now is not outer:
            outer = None
        trainer_epoch = prefetching_trainer_epoch()
        continues = self._prepare_pass(outer, trainer_epoch)
        progress = latest = self._now
        progress.is_open, progress.is_a_loop = True, reading.is_a_loop
        self._open.append(progress)
        errors, ahead, attributes = progress.start.errors, None, vars(self)
        is_whole = False
        try:
            for piece, latest, first in hooks.steps(
                self, self._steps(progress, reading, outer, continues), progress, reading
            ):
                if piece.error is not None:
                    errors += 1
                else:
                    counted: Any = piece.position, first, piece.extra, errors
                    if trainer_epoch is not None:  # The Trainer has trained only on the batch before.
                        counted, ahead = ahead, counted
                    if counted:
                        latest.last = counted
                        latest.outputs = piece.outputs
                        latest.taken += 1
                progress.long_inner_passes = 0
                # An inner pass, or set_epoch(), may have moved the loader since the last batch.
                attributes.update(_now=latest, repeated=piece.repeated, indices=piece.indices)
                yield piece
                if progress.is_ended:
                    raise RuntimeError(
                        "This pass over the loader was ended by load_state_dict(). Begin a new one."
                    )
            is_whole = True
        finally:
            progress.is_open = False
            self._open.remove(progress)
            if is_whole:
                self._move_to(Place(self._epoch_after(latest.start.epoch)))
            if outer is not None and (is_whole or self._now is latest):
                self._go_back_to(outer, was_long=is_whole or progress.taken > 1)

    def _prepare_pass(self, outer: Progress | None, trainer_epoch: int | None) -> Progress | None:
        """Moves to where the pass begins. It returns the peek that the pass goes on from, if any."""
        before = self._now
        self._peeks = self._peeks + 1 if before.taken == 1 and outer is None else 0
        place = before.start
        if outer is not None or before.taken > 1 or self._peeks > _FREE_PEEKS:
            place = Place(self._epoch_after(before.start.epoch + before.inner_passes))
        if trainer_epoch is not None and trainer_epoch > place.epoch and not self._options.evaluates:
            place = Place(trainer_epoch)
        if outer is not None:
            outer.inner_passes += 1
        is_same = place is before.start
        continues = before if is_same and self._opener.has_peeked(before) else None
        if continues is None and outer is None:
            self._opener.forget_peek()
        source = before.source if continues else self._source_at(place, is_for_a_pass=True)
        self._now = Progress(
            place, source, has_drawn=is_same and before.has_drawn, has_met=is_same and before.has_met
        )
        self._last_epoch = place.epoch
        return continues

    def _steps(
        self, progress: Progress, reading: Reading, outer: Progress | None, continues: Progress | None
    ) -> Iterator[Step]:
        steps_of = partial(
            self._opener.steps,
            is_inner=outer is not None,
            when_open=self._memory.epochs.take_note,
            free_source=partial(self._source_at, is_for_a_pass=True),
        )
        if not subclasses.wraps_batches(self._original):
            return steps_of(progress, self._device, is_a_peek=reading.is_a_peek, continues=continues)

        def for_subclass(number: int) -> Iterator[Step]:
            if not number:
                return steps_of(progress, None, is_a_peek=reading.is_a_peek, continues=continues)
            place = Place(self._epoch_after(progress.start.epoch + number - 1))
            return steps_of(Progress(place, self._source_at(place)), None)

        made = subclasses.through(self._original, for_subclass, self._outputs_before(progress.start))
        return on_device(made, self._device)

    def _outputs_before(self, place: Place) -> int:
        """How many batches a subclass's `__iter__` had made from `place` on when the state was saved."""
        return self._loaded[0].fields.get("outputs", 0) if self._loaded and self._loaded[1] is place else 0

    def _go_back_to(self, outer: Progress, *, was_long: bool) -> None:
        """After a pass inside another. That one may also be an iterator that was left and is still held."""
        outer.long_inner_passes += was_long
        is_a_warm_up = was_long and not outer.is_a_loop and outer.taken <= _MOST_WARM_UP_STEPS
        if outer.is_open and outer.long_inner_passes < _MOST_INNER_PASSES and not is_a_warm_up:
            self._now = outer

    def _follow_users_epoch(self) -> bool:
        """Takes up an epoch that the user has set on their own sampler or dataset. Says if there was one."""
        epoch = self._memory.epochs.set_by_user(self._last_epoch, keeps_apart=self._options.evaluates)
        if epoch is not None:
            self._go_to_epoch(epoch)
            self._memory.epochs.take_note()
        return epoch is not None

    def _go_to_epoch(self, epoch: int) -> None:
        now = self._now
        if epoch != now.start.epoch or now.taken > 1:
            self._move_to(Place(epoch))
        elif not now.is_under_way:
            now.last, now.taken = None, 0

    def _change_options(self, **changes: Any) -> None:
        """For a framework that takes the loader in. The position stays."""
        options = replace(self._options, **changes)
        if options != self._options:
            self._options = self._seed._options = self._opener._options = options
            self._made = None
            if not self._now.taken:
                self._move_to(self._now.start)

    def _epoch_after(self, epoch: int) -> int:
        return 0 if self._options.evaluates else epoch + 1

    def _move_to(self, place: Place) -> None:
        self._now = Progress(place, self._source_at(place))
        self.repeated = 0
        self.indices: list[Any] | None = None

    def _source_at(self, place: Place, *, is_for_a_pass: bool = False, restores: bool = True) -> Source:
        """The latest source, unless the DataLoader has changed or an open pass has that one's workers."""
        settings = sources.settings_of(self._original)
        if self._made is not None and self._made[1:] == (place.rules, settings):
            is_busy = any(progress.source is self._made[0] for progress in self._open)
            # Remote workers take their CPUs from the cluster, and can serve several passes in turn.
            if not (is_for_a_pass and is_busy) or self._options.remote_workers:
                return self._made[0]
        nested = partial(Loader, device=None, group=self._group)
        source = sources.source_for(self._original, self._options, self._memory, place.rules, nested)
        self._made = source, place.rules, settings
        self._memory.watch_epochs(source.with_epochs())
        if restores and self._loaded is not None and self._loaded[1] is place:
            source.restore(self._loaded[0], self._opener.ranks())
        return source
