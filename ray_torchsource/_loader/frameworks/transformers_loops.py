"""The loader in the loops of transformers' Trainer, be it ours or transformers' own."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from traceback import walk_stack
from typing import Any
from unittest.mock import patch

import torch

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.torch_compat.versions import warn_if_untested
from ray_torchsource._loader.frameworks import accelerate_settings, twins
from ray_torchsource._loader.frameworks.skipping import skip_first_batches
from ray_torchsource._loader.passes import Reading
from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.source import Piece
from ray_torchsource._loader.state import Order

# The Trainer asks a loader through `has_length` at the most, and the loader asks here through `hooks`.
_DEPTH = 6
_TOO_FEW = (
    "This checkpoint is from a later epoch of a stream of unknown length, and transformers' Trainer does "
    "not record which. Train with ray_torchsource.huggingface.Trainer, which saves the loader's state, or "
    "pass ignore_data_skip=True to begin the stream anew."
)


def calling_trainer(method: str, loader: Any) -> Any:
    """The Trainer whose `method` was given this loader and is now asking for its length or batches."""
    if "transformers.trainer" not in sys.modules:
        return None
    for frame, _ in islice(walk_stack(sys._getframe(1)), _DEPTH):
        if frame.f_code.co_name == method and frame.f_locals.get("dataloader") is loader:
            trainer = frame.f_locals.get("self")
            if is_instance(trainer, "transformers.trainer", "Trainer"):
                warn_if_untested("transformers")
                return trainer
    return None


def seed_of(trainer: Any) -> int:
    return trainer.args.seed if trainer.args.data_seed is None else trainer.args.data_seed


def begin_training(loader: Any, trainer: Any) -> None:
    """Makes each epoch's order a function of the Trainer's seed, so that a count of batches resumes it."""
    if loader._seed.value is None and loader._seed._generator() is torch.default_generator:
        loader._seed.settle(seed_of(trainer))
    _share_as_trainer_does(loader, trainer)
    if type(trainer).get_resumed_dataloader.__module__.startswith("transformers."):
        trainer.get_resumed_dataloader = resumed


def resumed(dataloader: Any, num_batches: int) -> Any:
    return skip_first_batches(dataloader, num_batches, _TOO_FEW)


def evaluation_twin(loader: Any, trainer: Any) -> Any:
    _share_as_trainer_does(loader, trainer)
    source, options, ranks = loader._now.source, loader._options, loader._opener.ranks()
    changes = {}
    if options.uneven == "exact" and not source.already_split:  # Each step gathers, so that would hang.
        changes["uneven"] = "auto"
    twin = twins.twin_of(loader, **changes)
    if twin._seed.value is None:
        twin._seed.settle(seed_of(trainer))
    is_stream = source.order in (Order.STREAM, Order.PARQUET)
    is_ours_to_split = not source.already_split and options.sharding == "auto"
    # As in transformers, dispatch_batches=False asks that each rank reads for itself.
    may_dispatch = ranks.group is not None and trainer.accelerator.dispatch_batches is not False
    if is_stream and is_ours_to_split and may_dispatch:
        twin._ties.reads_for = ranks
        twin._opener.ranks = Ranks  # It reads the whole stream, as a process that is alone does.
        twin._device = None  # The Trainer moves each batch to its own rank's device.
    return twin


def evaluation_pieces(loader: Any, trainer: Any, reading: Reading) -> Iterator[Piece]:
    twin = evaluation_twin(loader, trainer)
    gather = partial(_gather, trainer)
    count = partial(_count_labels, trainer, trainer._get_num_items_in_batch)
    with patch.multiple(trainer, create=True, gather_function=gather, _get_num_items_in_batch=count):
        yield from twins.pieces_of(loader, twin, reading)


def _share_as_trainer_does(loader: Any, trainer: Any) -> None:
    if loader._ties.link is None and loader._group is None:
        accelerate_settings.check(trainer.accelerator)
        loader._group = loader._opener._group = accelerate_settings.data_parallel_group(trainer.accelerator)


def _gather(trainer: Any, data: Any) -> Any:
    return trainer.accelerator.gather_for_metrics(data, trainer.args.eval_use_gather_object)


def _count_labels(trainer: Any, original: Any, *arguments: Any) -> Any:
    """What the Trainer divides a batch's loss by, such that the loss is that batch's own mean.

    It would count the labels of all ranks, fillers too, and then weigh each rank's loss by its rows.
    """
    if not trainer.args.average_tokens_across_devices or trainer.args.world_size == 1:
        return original(*arguments)
    with patch.multiple(trainer.args, average_tokens_across_devices=False):
        count = original(*arguments)
    return None if count is None else count * trainer.args.world_size
