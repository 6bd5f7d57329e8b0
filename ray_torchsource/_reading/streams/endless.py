"""Telling from its code that a stream has no end. Its shards would never make way for each other."""

import dis
import inspect
import itertools
import sys
from types import CodeType, GeneratorType
from typing import Any

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.code import start_of
from ray_torchsource._core.torch_compat.web_dataset import is_resampled

_ENDLESS_ITERATORS = {"cycle": itertools.cycle, "count": itertools.count}
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_NEVER_GO_ON = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "RAISE_VARARGS", "RERAISE")
_LOOP_STARTS = ("GET_ITER", "GET_YIELD_FROM_ITER")
_LOOP_STEPS = ("FOR_ITER", "SEND")  # Each jumps once its iterator has ended.


def is_endless(stream: Any) -> bool:
    """True only if that is certain. It takes no sample."""
    if isinstance(stream, tuple(_ENDLESS_ITERATORS.values())):
        return True
    if isinstance(stream, GeneratorType):
        source = inspect.getgeneratorlocals(stream).get(".0")  # What a generator expression loops over.
        return _never_returns(stream.gi_code) if source is None else is_endless(source)
    if is_instance(stream, "datasets", "IterableDataset"):
        return _repeats_for_ever(stream._ex_iterable)
    if is_instance(stream, "webdataset", "DataPipeline"):
        # A resampled one draws from all of its files in each shard, so none is left out.
        return stream.repetitions >= sys.maxsize and stream.nsamples <= 0 and not is_resampled(stream)
    method = getattr(type(stream), "__iter__", None)
    return inspect.isgeneratorfunction(method) and _never_returns(method.__code__)


def _repeats_for_ever(step: Any) -> bool:
    """For a step of a Hugging Face stream."""
    while step is not None and type(step).__name__ != "TakeExamplesIterable":
        if type(step).__name__ == "RepeatExamplesIterable" and step.num_times is None:
            return True
        step = getattr(step, "ex_iterable", None)
    return False


def _never_returns(code: CodeType) -> bool:
    """Whether no way through the bytecode leads to a `return`, from its start or from an `except`."""
    bytecode: Any = dis.Bytecode(code)
    steps = list(bytecode)
    number_at = {step.offset: number for number, step in enumerate(steps)}
    endless_loops = _endless_loops(steps)
    waiting = [0, *(number_at[handler.target] for handler in bytecode.exception_entries)]
    reached = set()
    while waiting:
        number = waiting.pop()
        if number in reached or number == len(steps):
            continue
        reached.add(number)
        step = steps[number]
        if step.opname in _RETURNS:
            return False
        if step.opname not in _NEVER_GO_ON:
            waiting.append(number + 1)
        if step.opcode in dis.hasjrel and number not in endless_loops:
            waiting.append(number_at[step.argval])
    return True


def _endless_loops(steps: list[dis.Instruction]) -> set[int]:
    """The numbers of the steps that take the next item of a `cycle(...)` or a `count(...)`."""
    loaded_at = {}  # By place in the source, the last name of `itertools.cycle` or the like.
    loops = set()
    is_next_loop_endless = False
    for number, step in enumerate(steps):
        if step.opname.startswith("LOAD_"):
            loaded_at[start_of(step)] = step.argval
        elif step.opname in _LOOP_STARTS and (call := steps[number - 1]).opname.startswith("CALL"):
            is_next_loop_endless = str(loaded_at.get(start_of(call))) in _ENDLESS_ITERATORS
        elif step.opname in _LOOP_STEPS and is_next_loop_endless:
            loops.add(number)
            is_next_loop_endless = False
        elif step.opname.startswith("CALL"):  # The iterator went to a generator expression.
            is_next_loop_endless = False
    return loops
