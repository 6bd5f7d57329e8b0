"""The points at which the loader lets a framework in. Where none is at work, each changes nothing.

A stock framework knows only DataLoaders, and has no way to tell another loader what it wants of it. So the
loader looks at who is calling.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from traceback import walk_stack
from typing import Any

from ray_torchsource._core.torch_compat.collectives import has_sharded_model
from ray_torchsource._loader.frameworks import (
    accelerate_link,
    accelerate_passes,
    lightning_loops,
    transformers_loops,
    twins,
)
from ray_torchsource._loader.frameworks.fillers import without_needless_fillers
from ray_torchsource._loader.frameworks.in_order import dealt_by_rank_0
from ray_torchsource._loader.passes import Progress, Reading, Step
from ray_torchsource._loader.source import Piece
from ray_torchsource._loader.state import UNKNOWN
from ray_torchsource._loader.views import public

_ADDED_BY_ACCELERATE = ("total_batch_size", "total_dataset_length")
_PREPARING = ("Accelerator.prepare", "Accelerator.prepare_data_loader")


def length(loader: Any) -> int:
    """The number of batches that the caller's next pass has, or UNKNOWN."""
    if (loop := _lightning_loop()) is not None and lightning_loops.evaluates(loop):
        loader = twins.twin_of(loader)
    elif (trainer := transformers_loops.calling_trainer("evaluation_loop", loader)) is not None:
        loader = transformers_loops.evaluation_twin(loader, trainer)
    elif (trainer := transformers_loops.calling_trainer("set_initial_training_values", loader)) is not None:
        transformers_loops.begin_training(loader, trainer)
    elif loader._ties.link is not None:
        loader._ties.link.note_length(loader)
    else:
        loader._ties.was_measured = True
        _keep_step_if_needed(loader)
    if loader._ties.reads_for is not None:
        return UNKNOWN
    source = loader._source_at(loader._now.start)
    if not loader._ties.counts_fillers:
        source = copy.copy(source)
        source._options = replace(source._options, steps_together=False)
    return source.steps(loader._opener.ranks())


def pieces(loader: Any) -> Callable[[Reading], Iterator[Piece]]:
    """What begins the caller's pass."""
    if _is_read_by_a_stream():
        return loader._pass
    if (loop := lightning_loops.calling_loop()) is not None:
        if lightning_loops.evaluates(loop):
            return partial(lightning_loops.evaluation_pieces, loader, loop)
        lightning_loops.begin_training(loop)
    if (trainer := transformers_loops.calling_trainer("evaluation_loop", loader)) is not None:
        return partial(transformers_loops.evaluation_pieces, loader, trainer)
    if loader._ties.link is not None:
        return partial(loader._ties.link.pieces, loader)
    _keep_step_if_needed(loader)
    return loader._pass


def steps(loader: Any, made: Iterator[Step], progress: Progress, reading: Reading) -> Iterator[Step]:
    """The steps of a pass, before the loader counts them."""
    ties = loader._ties
    if ties.reads_for is not None:
        made = dealt_by_rank_0(made, progress, ties.reads_for)
    if ties.spares_fillers and loader._options.uneven == "auto":
        made = without_needless_fillers(made, ties.read_ahead)
    state = accelerate_passes.gradient_state()
    if state is None or reading.is_a_peek or _is_read_by_a_stream():
        return made
    if not accelerate_passes.is_for_accelerate(loader, state, is_a_loop=reading.is_a_loop):
        return made
    return accelerate_passes.AcceleratedPass(loader, made, state).steps()


def takes_epoch(loader: Any) -> bool:
    """Whether `set_epoch` is to act. Lightning's evaluation loops call it, also in mid-epoch."""
    loop = _lightning_loop()
    if loop is not None and lightning_loops.evaluates(loop):
        return False
    loader._ties.restored = None
    return True


def attribute(loader: Any, name: str) -> Any:
    """An attribute that the loader does not have itself."""
    if name == "batch_sampler":
        loop = lightning_loops.calling_loop()
        if loop is not None and lightning_loops.evaluates(loop):
            return lightning_loops.batch_sampler(loader, loop)
    if name == "_is_accelerate_prepared" and notice_prepare(loader, depth=2):
        return True
    if name in _ADDED_BY_ACCELERATE and loader._ties.link is not None:
        return loader._ties.link.attribute(loader, name)
    return public(loader, "_original", name)


def notice_prepare(loader: Any, *, depth: int = 1) -> bool:
    """Whether the code that is `depth` calls above our caller is an Accelerator preparing the loader."""
    frame = sys._getframe(depth + 1)
    if frame.f_code.co_qualname not in _PREPARING or frame.f_globals["__name__"] != "accelerate.accelerator":
        return False
    accelerate_link.adopt(frame.f_locals["self"], loader)
    return True


def _lightning_loop() -> Any:
    loop = lightning_loops.calling_loop()
    return None if loop is None or _is_read_by_a_stream() else loop


def _is_read_by_a_stream() -> bool:
    """Whether this loader is a part of another's data, as in a WebLoader. A framework sees only that one."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe(1)))
    return any(module.startswith("ray_torchsource._loader.streams.") for module in modules)


def _keep_step_if_needed(loader: Any) -> None:
    """Gives a plain loop's evaluation filler steps where a sharded model or an Accelerator may need them."""
    options = loader._options
    if not options.evaluates or options.steps_together or options.uneven != "auto":
        return
    if loader._now.is_under_way or loader._opener.ranks().group is None:
        return
    is_sharded = has_sharded_model()
    if is_sharded or accelerate_passes.gradient_state() is not None:
        loader._change_options(steps_together=True)
        loader._ties.spares_fillers = True
        loader._ties.counts_fillers = is_sharded  # An Accelerator may have nothing to do with this loop.
