"""transformers' Trainer, which reads through our loader and keeps that loader's state in its checkpoints."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_pt_utils import BatchRebalanceSampler

from ray_torchsource._huggingface import packing
from ray_torchsource._huggingface.accelerator import Accelerator
from ray_torchsource._loader.frameworks import saving, transformers_loops
from ray_torchsource._loader.frameworks.ties import batches_done
from ray_torchsource._loader.loader import Loader
from ray_torchsource._loader.source import length_of
from ray_torchsource._loader.state import UNKNOWN


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that gives each sample once, and resumes exactly where it was saved.

    Args:
        *args, **kwargs: Those of `transformers.Trainer`.
    """

    _train_loader: Loader | None = None
    _has_restored_loader = False
    _must_check_packing = False
    data_collator: Any

    def create_accelerator_and_postprocess(self) -> None:
        """Makes the Trainer's Accelerator one of ours."""
        super().create_accelerator_and_postprocess()
        # transformers names the class in the middle of that method. Ours adds nothing to the constructor.
        self.accelerator.__class__ = Accelerator
        gather = self.accelerator.gather_for_metrics
        self.gather_function = partial(gather, use_gather_object=self.args.eval_use_gather_object)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Loader:
        users_collator = self.data_collator
        if packing.is_packed(dataset):
            self.data_collator = packing.PackedCollator(users_collator)
            self._must_check_packing = True
        try:
            loader = super()._get_dataloader(
                dataset, description, batch_size, sampler_fn, is_training, dataloader_key
            )
        finally:
            self.data_collator = users_collator
        loader._seed.settle(transformers_loops.seed_of(self))
        if not is_training:
            loader._change_options(mode="eval")
            # The Accelerator would keep it, and its workers, until the next training.
            loader._ties.link.loaders.remove(loader)
        elif isinstance(loader.batch_sampler, BatchRebalanceSampler):
            # It gives only this rank's batches, and as many on every rank.
            loader._change_options(sharding="none", uneven="exact")
        return loader

    def _prepare_inputs(self, inputs: Any) -> Any:
        inputs = super()._prepare_inputs(inputs)
        # Only now is the model on its device, and wrapped for its ranks.
        if self._must_check_packing and "position_ids" in inputs:
            packing.check_examples_stay_apart(self.model_wrapped, inputs)
            self._must_check_packing = False
        return inputs

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """As transformers'.

        Args:
            args, dataloader: The training's arguments and loader.
        """
        self._train_loader = dataloader if isinstance(dataloader, Loader) else None
        return super().set_initial_training_values(args, dataloader)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        """As transformers', and ends the pass with its last batch, so that a checkpoint is of the next.

        Args:
            epoch_iterator, num_batches, device: Where one step's batches come from, how many, and for where.
        """
        samples = super().get_batch_samples(epoch_iterator, num_batches, device)
        current = self._train_loader._ties.current if self._train_loader else None
        if current is not None and current.end_of_dataloader:
            next(epoch_iterator, None)
        return samples

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self._train_loader is not None and self.args.should_save:
            saving.save(self._train_loader, output_dir)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | Path | None, trial: Any
    ) -> tuple[int, int]:
        """The epoch to go on in and its batches so far, by the loader's state where there is one."""
        by_steps = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        loader = self._train_loader
        self._has_restored_loader = False
        if loader is None or checkpoint is None or self.args.ignore_data_skip:
            return by_steps
        try:
            if not saving.load(loader, checkpoint):
                return by_steps
        except ValueError as error:
            error.add_note("Under the Trainer, ignore_data_skip=True begins that epoch anew.")
            raise
        self._has_restored_loader = True
        done = batches_done(loader)
        if done is None:
            done = _least_batches_done(loader)
        if 0 < length_of(loader) <= done:  # A stream may hold more than its length says.
            return loader._now.start.epoch + 1, 0
        # The Trainer steps whenever this count is a multiple of the batches in a step.
        return loader._now.start.epoch, done - done % self.args.gradient_accumulation_steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The rest of a checkpoint's epoch.

        Args:
            dataloader: The training's loader.
            num_batches: How many batches to skip, if the checkpoint has no state of the loader.
        """
        if self._has_restored_loader:
            return dataloader
        return transformers_loops.resumed(dataloader, num_batches)


def _least_batches_done(loader: Loader) -> int:
    """After a change of the ranks or the batch size. With too many, the Trainer would end the epoch early."""
    if length_of(loader) == UNKNOWN:
        return 0
    samples_in_a_step = loader._opener.ranks().count * (loader.batch_size or 1)
    return min(loader._now.start.position // samples_in_a_step, len(loader) - 1)
