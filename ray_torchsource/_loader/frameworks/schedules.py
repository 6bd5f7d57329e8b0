"""Learning-rate schedules that were sized by `len(loader)` before `Accelerator.prepare`.

A DataLoader's length counts the batches of all ranks until it is prepared, so accelerate moves a prepared
scheduler once for each rank in every step. A loader that is already set up counts only this rank's from the
start. A schedule that was sized by that must move once in a step, or it would end too early.
"""

from typing import Any

from ray_torchsource._loader.log import say_once

_TOTALS = ("T_max", "total_iters", "total_steps", "num_training_steps")


def move_once_a_step(scheduler: Any, batches: int, accumulated: int, ranks: int) -> None:
    """Changes accelerate's wrapper of a scheduler, unless its total looks like steps times ranks."""
    if scheduler.split_batches or not scheduler.step_with_optimizer:
        return
    totals = _totals_of(scheduler.scheduler)
    is_for_all_ranks = bool(totals) and sum(totals) % ranks == 0
    is_by_length = any(_is_whole_epochs(total, batches, accumulated) for total in [*totals, sum(totals)])
    if is_for_all_ranks and not is_by_length:
        return
    scheduler.split_batches = True
    say_once(
        "len(loader) was asked for before prepare(), and counted this rank's batches. So the scheduler "
        "moves once in each step, and not once for each rank. Do not multiply its length by num_processes."
    )


def _totals_of(scheduler: Any) -> list[int]:
    """The numbers of steps that it was given. transformers keeps them in a `partial`."""
    settings = dict(vars(scheduler))
    for function in settings.get("lr_lambdas", ()):
        settings |= getattr(function, "keywords", {})
    totals = [settings[name] for name in _TOTALS if isinstance(settings.get(name), int)]
    if "_milestones" in settings and (last := _totals_of(settings["_schedulers"][-1])):
        return [last[0], settings["_milestones"][-1]]
    return totals


def _is_whole_epochs(total: int, batches: int, accumulated: int) -> bool:
    """Scripts round an epoch's steps up or down, or round only their product with the epochs."""
    if any(steps and total % steps == 0 for steps in (batches // accumulated, -(-batches // accumulated))):
        return True
    epochs = round(total * accumulated / batches)
    return abs(epochs * batches / accumulated - total) < 1
