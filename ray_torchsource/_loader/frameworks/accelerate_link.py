"""An Accelerator, ours or accelerate's own, and the loaders of ours that it has prepared."""

from collections.abc import Iterator
from typing import Any

import torch

from ray_torchsource._loader.frameworks import accelerate_settings, saving, schedules
from ray_torchsource._loader.frameworks.skipping import skip_first_batches
from ray_torchsource._loader.log import logger
from ray_torchsource._loader.passes import Reading
from ray_torchsource._loader.source import Piece
from ray_torchsource._loader.state import UNKNOWN


class Link:
    """Makes the Accelerator treat these loaders as it treats the DataLoaders that it prepares."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self.loaders: list[Any] = []
        self._has_trained = False
        # How many schedulers were prepared when a prepared loader's length was first asked for, by its id.
        self._schedulers_then: dict[int, int] = {}
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)

    @classmethod
    def of(cls, accelerator: Any) -> "Link":
        if "_torchsource_link" not in vars(accelerator):
            accelerator._torchsource_link = cls(accelerator)
        return accelerator._torchsource_link

    def add(self, loader: Any, *, places: bool | None = None, is_split: bool = False) -> None:
        """Applies the Accelerator's settings, where the loader's own leave the choice open.

        `is_split` says that the loader's batches have been made smaller for `split_batches`.
        """
        accelerator = self._accelerator
        if any(loader is known for known in self.loaders):
            return
        accelerate_settings.check(accelerator)
        if loader._group is None:
            loader._group = loader._opener._group = accelerate_settings.data_parallel_group(accelerator)
        ranks = loader._opener.ranks()
        if accelerator.split_batches and not is_split:
            accelerate_settings.with_split_batches(loader, ranks.count)
        if places is None:
            places = accelerator.device_placement
        if loader._device == "auto":
            loader._device = accelerator.device if places else None
        if loader._seed.value is None:
            has_groups = ranks.count < accelerator.num_processes
            loader._seed.settle(accelerate_settings.seed_of(accelerator, has_groups=has_groups))
        if not accelerator.even_batches and loader._options.uneven == "auto":
            loader._change_options(uneven="exact")
        loader._change_options(steps_together=True)
        loader._ties.spares_fillers = False
        loader._ties.counts_fillers = True
        loader._ties.link = self
        self.loaders.append(loader)

    def forget_loaders(self) -> None:
        self.loaders = []
        self._has_trained = False
        self._schedulers_then = {}

    def note_length(self, loader: Any) -> None:
        self._schedulers_then.setdefault(id(loader), len(self._accelerator._schedulers))

    def attribute(self, loader: Any, name: str) -> Any:
        """The two attributes that accelerate adds to a DataLoader."""
        if name == "total_dataset_length":
            return len(loader.dataset)
        return loader.batch_size and loader.batch_size * loader._opener.ranks().count

    def pieces(self, loader: Any, reading: Reading) -> Iterator[Piece]:
        """A pass. After a state from an epoch's last batch it is the next epoch, and not an empty one."""
        would_train = torch.is_grad_enabled() and bool(self._accelerator._optimizers)
        if loader._ties.refusal and loader._ties.restored is not None and would_train:
            raise ValueError(loader._ties.refusal)
        loader._ties.refusal = None
        self._begin_pass(loader, reading)
        may_be_at_end = loader._ties.restored is loader._now.start and loader._now.start.begun
        loader._ties.restored = None
        for piece in loader._pass(reading):
            may_be_at_end = False
            yield piece
        if may_be_at_end:
            yield from loader._pass(reading)

    def _begin_pass(self, loader: Any, reading: Reading) -> None:
        from accelerate.utils import synchronize_rng_states

        accelerator = self._accelerator
        if reading.is_a_peek or accelerator.num_processes == 1:
            return
        synchronize_rng_states([kind for kind in accelerator.rng_types if kind != "generator"])
        if self._has_trained or loader._options.evaluates or not torch.is_grad_enabled():
            return
        batches = loader._now.source.steps(loader._opener.ranks())
        if loader._ties.was_measured and batches not in (0, UNKNOWN):
            for scheduler in accelerator._schedulers[: self._schedulers_then.get(id(loader))]:
                if hasattr(scheduler, "split_batches"):  # DeepSpeed moves its own.
                    accumulated = accelerator.gradient_accumulation_steps
                    schedules.move_once_a_step(scheduler, batches, accumulated, accelerator.num_processes)
        self._has_trained = bool(accelerator._schedulers)

    def _save(self, models: Any, weights: Any, folder: str) -> None:
        accelerator = self._accelerator
        on_each_node = accelerator.project_configuration.save_on_each_node
        if accelerator.is_main_process or (on_each_node and accelerator.is_local_main_process):
            for number, loader in enumerate(self.loaders):
                if not loader._options.evaluates:
                    saving.save(loader, folder, number)

    def _load(self, models: Any, folder: str) -> None:
        for number, loader in enumerate(self.loaders):
            ties = loader._ties
            ties.refusal = None
            try:
                if not loader._options.evaluates and saving.load(loader, folder, number):
                    ties.restored = loader._now.start
            except ValueError as error:
                # A script may load a checkpoint for its weights, and have prepared only other data.
                ties.refusal = str(error)
                ties.restored = loader._now.start
                logger.warning("load_state() has left %r where it was. %s", loader, error)


def adopt(accelerator: Any, loader: Any) -> None:
    """For accelerate's own Accelerator, whose `prepare` hands back what is no DataLoader."""
    Link.of(accelerator).add(loader)
    if type(accelerator).skip_first_batches.__module__.startswith("accelerate."):
        accelerator.skip_first_batches = skip_first_batches
