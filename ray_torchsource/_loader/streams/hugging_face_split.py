"""One reader's share of a Hugging Face stream, such that all shares together are the stream's own rows.

| the stream's last step | its share |
|---|---|
| treats each row alone, as do all before it | the same steps on some of the sources |
| treats each row alone | that step on a share of its input |
| is a batched `map`, or takes indices | that step on every n-th whole batch |
| goes by position, as `take` does | that step on all rows, with blanks for those of other readers |
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from datasets.iterable_dataset import shift_ex_examples_rngs

from ray_torchsource._core.permutation import mix
from ray_torchsource._core.torch_compat.hugging_face import (
    BY_POSITION,
    CONCATENATE,
    FILTER,
    INTERLEAVE,
    MAP,
    PLUMBING,
    REBATCH,
    REPEAT,
    SHARD_MIXER,
    SHUFFLE,
    SOURCES,
    inputs_of,
    kind_of,
    steps_in,
)
from ray_torchsource._loader.agreement import Proof
from ray_torchsource._loader.streams.base import Task
from ray_torchsource._loader.streams.dealer import Dealer, Prover, Share, own_sources, share_of
from ray_torchsource._loader.streams.hugging_face_graph import (
    Names,
    runs_users_code,
    shards_of,
    with_inputs,
    with_shards,
)
from ray_torchsource._loader.streams.hugging_face_steps import (
    Blanked,
    Dealt,
    Digests,
    Interleaved,
    Nothing,
    WithoutBlanks,
)

# These pass rows on without looking inside them.
_MOVING = frozenset({*BY_POSITION, *INTERLEAVE, CONCATENATE, REPEAT, SHARD_MIXER, SHUFFLE})


class Splitter:
    """Makes the share of the reader that `task` names. Its proofs are added to `proofs`."""

    def __init__(self, task: Task, names: Names, proofs: list[Proof]) -> None:
        self._task = task
        self._names = names
        self._proofs = proofs
        self._splits = 0  # Every reader counts the same places at which the graph is split.

    def share(self, step: Any, *, trusts: bool = False) -> Any:
        task = self._task
        if all(map(_treats_rows_alone, steps_in(step))):
            return shift_ex_examples_rngs(self._by_sources(step), task.reader)
        if trusts and step.num_shards >= task.sharers:
            share = share_of(task, step.num_shards, workers_may_copy=False)
            return step.shard_data_sources(share.groups, share.group) if share else Nothing(step)
        step = _unfolded(step)
        if _treats_rows_alone(step):
            return with_inputs(step, [self.share(source) for source in inputs_of(step)])
        if _takes_runs(step):
            return self._by_runs(step)
        if _takes_blanks(step):
            return self._by_blanks(step)
        return self._dealt(step, lambda dealer: Dealt(step, dealer), [step])

    def _by_sources(self, step: Any) -> Any:
        sources = [each for each in steps_in(step) if kind_of(each) in SOURCES]
        shards = [(number, shard) for number, source in enumerate(sources) for shard in shards_of(source)]
        is_users = any(map(runs_users_code, sources))
        share = share_of(self._task, len(shards), workers_may_copy=not is_users)
        self._splits += 1
        if share is None:
            return Nothing(step)
        names = self._names.of(step) if self._task.sharers > 1 else [""] * len(shards)
        is_shuffled = self._task.sharers > 1 and SHUFFLE in map(kind_of, steps_in(step))
        own = own_sources(names, share, self._task, shuffled=is_shuffled)
        if share.copies > 1:
            own.sort(key=names.__getitem__)
        numbers = iter(range(len(sources)))

        def rebuilt(each: Any) -> Any:
            if kind_of(each) not in SOURCES:
                inputs = list(map(rebuilt, inputs_of(each)))
                # Copies read their shards in one piece. Mixing them would only add a thread.
                return (
                    inputs[0]
                    if kind_of(each) == SHARD_MIXER and share.copies > 1
                    else with_inputs(each, inputs)
                )
            number = next(numbers)
            if not (places := [at for at in own if shards[at][0] == number]):
                return Nothing(each)
            source = with_shards(each, [shards[at][1] for at in places])
            if share.copies == 1:
                return source
            order = sorted(own, key=names.__getitem__).index(places[0])
            return Dealt(source, self._dealer(f"{share.group}.{order}", share, is_users=is_users))

        return rebuilt(step)

    def _by_runs(self, step: Any) -> Any:
        run = step.batch_size if step.batched else 1
        chain = [step, *_one_to_one(step.ex_iterable, run)]
        return self._dealt(step, lambda dealer: _below(chain, dealer), inputs_of(chain[-1]), run)

    def _by_blanks(self, step: Any) -> Any:
        """Rows that are another reader's go through `step` as blanks, so that it picks the same rows."""
        is_users = any(runs_users_code(_input_of_chain(branch)) for branch in _branches(step))
        if (share := self._copies(is_users)) is None:
            return Nothing(step)

        def with_blanks(branch: Any) -> Any:
            dealer = self._dealer("branch", share, is_users=is_users)
            dealer.prover = Digests()
            chain = _one_to_one(branch, 1)
            return Blanked(_below(chain, dealer) if chain else Dealt(branch, dealer, by_row=True), dealer)

        prover = Prover(f"step{self._splits}", share.copies, self._proofs)
        return WithoutBlanks(_blanked(step, with_blanks), prover, has_tables=step.iter_arrow is not None)

    def _dealt(self, step: Any, make: Callable[[Dealer], Any], unsplit: list[Any], run: int = 1) -> Any:
        is_users = any(map(runs_users_code, unsplit))
        if (share := self._copies(is_users)) is None:
            return Nothing(step)
        return step if share.copies == 1 else make(self._dealer("", share, is_users=is_users, run=run))

    def _copies(self, is_users: bool) -> Share | None:
        """Each split begins with another reader, since a short input has few runs to deal."""
        self._splits += 1
        task, turn = self._task, self._splits - 1
        if is_users:
            turned = task._replace(
                worker=(task.worker - turn) % task.workers, share=(task.share - turn) % task.sharers
            )
            return share_of(turned, 1, workers_may_copy=False)
        return Share(0, 1, (task.reader - turn) % task.readers, task.readers)

    def _dealer(self, name: str, share: Share, *, is_users: bool, run: int = 1) -> Dealer:
        prover = Prover(f"step{self._splits}.{name}", share.copies, self._proofs)
        seed = mix(self._task.epoch_seed, self._splits, share.group) if is_users else None
        return Dealer(share.copy, share.copies, prover, run=run, seed=seed)


def _treats_rows_alone(step: Any) -> bool:
    """Whether its rows from shares of its input are, together, its rows from the whole."""
    kind = kind_of(step)
    if kind in (MAP, FILTER):
        return not (step.batched or step.with_indices)
    if kind in INTERLEAVE:
        return step.stopping_strategy == "all_exhausted_without_replacement" and _draws_from_all(step)
    if kind in PLUMBING:
        return not getattr(step, "drop_last_batch", False)
    return kind in SOURCES or kind in (SHUFFLE, SHARD_MIXER, CONCATENATE, REPEAT)


def _draws_from_all(step: Any) -> bool:
    return all(getattr(step, "probabilities", None) or [1])


def _takes_runs(step: Any) -> bool:
    """Whether it is a `map` or a `filter` that sees no more than one batch and its indices."""
    if kind_of(step) not in (MAP, FILTER) or step.is_batch_accumulate_arrow_table_function:
        return False
    if step.with_indices and inspect.iscoroutinefunction(step.function):
        return False
    return not step.batched or (step.batch_size or 0) > 0


def _takes_blanks(step: Any) -> bool:
    """Whether it can be given blanks for rows, and that saves work. A table of many rows has no blank."""
    if step.iter_arrow is not None:
        has_single_rows = all(getattr(branch, "batch_size", None) == 1 for branch in inputs_of(step))
        return (
            kind_of(step) in INTERLEAVE
            and has_single_rows
            and set(map(kind_of, inputs_of(step))) == {REBATCH}
        )
    return kind_of(step) in _MOVING and not {MAP, *INTERLEAVE}.isdisjoint(map(kind_of, steps_in(step)))


def _unfolded(step: Any) -> Any:
    """A shuffle runs the steps before it on several groups of shards, which decides their batches."""
    return step._interleave_shards() if kind_of(step) == SHARD_MIXER else step


def _one_to_one(step: Any, run: int) -> list[Any]:
    """The steps from `step` down that each give one row for one, and so can follow the dealing."""
    chain: list[Any] = []
    while True:
        is_plain_map = kind_of(step) == MAP and not step.batched and _takes_runs(step)
        is_plumbing = kind_of(step) in PLUMBING and (_treats_rows_alone(step) or step.batch_size == run)
        if not (is_plain_map or is_plumbing):
            return chain
        chain.append(step)
        step = step.ex_iterable


def _input_of_chain(step: Any) -> Any:
    chain = _one_to_one(step, 1)
    return chain[-1].ex_iterable if chain else step


def _below(chain: list[Any], dealer: Dealer) -> Any:
    """Copies of the steps in `chain`, which get only the rows that `dealer` keeps."""
    built = Dealt(chain[-1].ex_iterable, dealer, by_row=isinstance(dealer.prover, Digests))
    for step in reversed(chain):
        built = with_inputs(step, [built])
        if getattr(step, "with_indices", False):
            built.function = functools.partial(_with_true_indices, step.function, dealer)
    return built


def _with_true_indices(function: Callable[..., Any], dealer: Dealer, /, *arguments: Any, **more: Any) -> Any:
    *values, kept = arguments
    indices = list(map(dealer.position_of, kept)) if isinstance(kept, list) else dealer.position_of(kept)
    return function(*values, indices, **more)


def _branches(step: Any) -> list[Any]:
    """What lies below the steps that only move rows."""
    step = _unfolded(step)
    if kind_of(step) not in _MOVING:
        return [step]
    return [branch for source in inputs_of(step) for branch in _branches(source)]


def _blanked(step: Any, change: Callable[[Any], Any]) -> Any:
    """A copy with `change` applied to each of its `_branches`."""
    step = _unfolded(step)
    if kind_of(step) not in _MOVING:
        return change(step)
    step = with_inputs(step, [_blanked(source, change) for source in inputs_of(step)])
    return Interleaved(step) if kind_of(step) in INTERLEAVE else step
