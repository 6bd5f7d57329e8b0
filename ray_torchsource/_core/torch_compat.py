"""Every use of an internal of torch, Lightning, Hugging Face, WebDataset, NumPy or Python. Tests pin each."""

import copy
import ctypes
import inspect
import pickle
import random
import signal
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.random import get_bit_generator  # type: ignore[attr-defined]
from torch import nn
from torch._utils import ExceptionWrapper
from torch.utils.data import IterDataPipe, get_worker_info
from torch.utils.data._utils import signal_handling
from torch.utils.data._utils import worker as _worker
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torch.utils.data.graph import traverse_dps
from torch.utils.data.graph_settings import apply_sharding

from ray_torchsource._core.checks import is_instance

# The child under which torch.compile's wrapper holds the model, and so a part of each state dict key.
COMPILED_CHILD = "_orig_mod"
# Lightning's Trainer is this many calls away at the most, through its fetcher and its combined loader.
_TRAINER_DEPTH = 12


class EmulatedWorker:
    """What `get_worker_info()` returns in a worker. `asked` tells whether anything has read its id."""

    def __init__(self, index: int, count: int, seed: int, dataset: object) -> None:
        self._index = index
        self.num_workers = count
        self.seed = seed
        self.dataset = dataset
        self.asked = False

    @property
    def id(self) -> int:
        self.asked = True
        return self._index


class iterate_with(Iterator[Any]):
    """Iterates with `module.name` set to `value` while a sample is being made, and only then.

    It is no generator, since one of those could not go on after a sample's error.
    """

    def __init__(self, samples: Iterable[Any], module: ModuleType, name: str, value: object) -> None:
        self._samples, self._names, self._name, self._value = samples, vars(module), name, value
        self._iterator: Iterator[Any] | None = None

    def __next__(self) -> Any:
        names, name = self._names, self._name
        outside, names[name] = names[name], self._value
        try:
            if self._iterator is None:
                self._iterator = iter(())  # If __iter__ raises, the stream has ended.
                self._iterator = iter(self._samples)
            return next(self._iterator)
        finally:
            names[name] = outside


def iterate_as_worker(samples: Iterable[Any], worker: EmulatedWorker | None) -> Iterator[Any]:
    """Iterates while `get_worker_info()` gives `worker`; the consumer still sees the real answer."""
    return iterate_with(samples, _worker, "_worker_info", worker)


def datapipe_branches(pipe: IterDataPipe) -> list[list[Any]]:
    """Returns each path through the graph, from `pipe` back to a source."""

    def paths(graph: dict[int, Any]) -> list[list[Any]]:
        return [[step, *rest] for step, inputs in graph.values() for rest in paths(inputs) or [[]]]

    return paths(traverse_dps(pipe))


def is_sharding_filter(step: object) -> bool:
    return callable(getattr(type(step), "apply_sharding", None))


def is_set_by_hand(sharding_filter: object) -> bool:
    """Whether the filter already keeps a share, or listens to a sharding group other than the default."""
    groups = {
        *getattr(sharding_filter, "groups", ()),
        getattr(sharding_filter, "sharding_group_filter", None),
    }
    in_other_group = bool(groups - {None, SHARDING_PRIORITIES.DEFAULT})
    return in_other_group or getattr(sharding_filter, "num_of_instances", 1) > 1


def register_collate(sample_type: type, collate: Any) -> None:
    """Makes torch's default collate hand batches of `sample_type` to `collate`."""
    default_collate_fn_map[sample_type] = collate


def shard_across_ranks(pipe: IterDataPipe, index: int, count: int) -> None:
    """Sets the pipe's filters to one rank's share, which a DataLoader2's workers can divide again."""
    apply_sharding(pipe, count, index, SHARDING_PRIORITIES.DISTRIBUTED)


def uncompiled(model: nn.Module) -> nn.Module:
    return dict(model.named_children()).get(COMPILED_CHILD, model)


def is_compiled(model: nn.Module) -> bool:
    """Whether any part runs as a graph, which a change to its layers would miss or have built anew."""
    return any(
        isinstance(part, torch.jit.ScriptModule) or uncompiled(part) is not part or part._compiled_call_impl
        for part in model.modules()
    )


@contextmanager
def without_tf32() -> Iterator[None]:
    settings: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    before = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "ieee"
        yield
    finally:
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision


def layer_versions(state: Mapping[str, Any]) -> dict[str, Any]:
    """Where a state dict keeps the version that each layer was saved with."""
    return getattr(state, "__dict__", {}).setdefault("_metadata", {})


def check_launched(fabric: Any) -> None:
    fabric._validate_launched()


def prefetching_trainer_epoch() -> int | None:
    """If a Trainer that will stay one batch ahead is asking for the first batch, the least epoch it is in.

    It reads ahead in data of unknown length. It then saves the loader's state as if that batch had been
    trained on, and after a resume it sets the epoch only once the first batch is gone. Its only sign of
    this is that it asks from within its fetcher's `__iter__`.
    """
    frame, epoch = inspect.currentframe(), None
    for _ in range(_TRAINER_DEPTH):
        if frame is None:
            break
        if frame.f_code.co_qualname == "_PrefetchDataFetcher.__iter__":
            epoch = 0
        elif epoch is not None and frame.f_code.co_qualname == "_FitLoop.setup_data":
            return frame.f_locals["self"].epoch_progress.current.processed
        frame = frame.f_back
    return epoch


# Hugging Face streams.
# Steps are known by exact class name, so that one from a later release stops the split.
_SOURCES = {"ExamplesIterable", "ArrowExamplesIterable"}
_PLUMBING = {"FormattedExamplesIterable", "RebatchedArrowExamplesIterable", "SelectColumnsIterable"}
_FUNCTIONS = {"MappedExamplesIterable": "map", "FilteredExamplesIterable": "filter"}
_OTHERS = {
    "BufferShuffledExamplesIterable": "shuffle",
    "CyclingMultiSourcesExamplesIterable": "interleave_datasets",
    "HorizontallyConcatenatedMultiSourcesExamplesIterable": "concatenate_datasets",
    "RandomlyCyclingMultiSourcesExamplesIterable": "interleave_datasets",
    "RepeatExamplesIterable": "repeat",
    "SkipExamplesIterable": "skip",
    "TakeExamplesIterable": "take",
    "VerticallyConcatenatedMultiSourcesExamplesIterable": "concatenate_datasets",
}


def is_split_by_node(stream: Any) -> bool:
    return bool(stream._distributed)


def reshuffles_safely(stream: Any) -> bool:
    """Whether a new epoch gives the stream's rows in a new order, which its user has asked for.

    A new epoch reorders the sources of any stream, and so changes the rows that are picked by position.
    """

    def paths(step: Any) -> Iterator[list[Any]]:
        inputs = getattr(step, "ex_iterables", None) or [getattr(step, "ex_iterable", None)]
        for source in inputs:
            yield from ([step, *path] for path in ([[]] if source is None else paths(source)))

    is_shuffled = False
    for path in paths(stream._ex_iterable):
        picks_by_position = False
        for step in path:
            name = _OTHERS.get(type(step).__name__)
            shuffles = name == "shuffle" or type(step).__name__.startswith("RandomlyCycling")
            if getattr(step, "with_indices", False) or (shuffles and picks_by_position):
                return False
            is_shuffled, picks_by_position = (
                is_shuffled or shuffles,
                picks_by_position or name in ("take", "skip"),
            )
    return is_shuffled


def stream_at_epoch(stream: Any, epoch: int) -> Any:
    """A copy at `epoch`. set_epoch() writes, unlocked, to memory that all DataLoader workers share."""
    if epoch == stream.epoch:
        return stream
    twin = object.__new__(type(stream))
    vars(twin).update(vars(stream), _epoch=epoch)
    return twin


def unsplittable_step(stream: Any) -> str | None:
    """Names a step whose rows can depend on their neighbours or their position, if there is one."""
    if is_split_by_node(stream):
        return "split_dataset_by_node"
    if stream._starting_state_dict:
        return "load_state_dict"
    step = stream._ex_iterable
    while (name := type(step).__name__) not in _SOURCES:
        if name in _FUNCTIONS:
            for option in ("with_indices", "batched"):
                if getattr(step, option):
                    return f"{_FUNCTIONS[name]}({option}=True)"
        elif name not in _PLUMBING or getattr(step, "drop_last_batch", False):
            return _OTHERS.get(name, name)
        step = step.ex_iterable
    return None


# WebDataset.
_NODE_SPLITTERS = ("single_node_only", "split_by_node")


def on_one_node(samples: Iterable[Any]) -> Iterable[Any]:
    """Makes any WebDataset inside `samples` go by `get_worker_info()` alone.

    Our shards already count the ranks. Left alone, it would also look at torch.distributed and at
    RANK, WORLD_SIZE, WORKER and NUM_WORKERS, and then refuse to run or split a second time.
    """
    utils = sys.modules.get("webdataset.utils")
    return samples if utils is None else iterate_with(samples, utils, "pytorch_worker_info", _worker_only)


def _worker_only(group: object = None) -> tuple[int, int, int, int]:
    worker = get_worker_info()
    # The node splitters ask too, but ignore the id, so they must not pass for sharding by it.
    if worker is None or sys._getframe(1).f_code.co_name in _NODE_SPLITTERS:
        return 0, 1, 0, 1
    return 0, 1, worker.id, worker.num_workers


def _stages(dataset: Any) -> Iterator[Any]:
    """The pipelines and the stages of a WebDataset, in the order in which samples pass them."""
    if is_instance(dataset, "webdataset", "DataPipeline"):
        for stage in dataset.pipeline:
            yield from _stages(stage)
    yield dataset


def shard_urls(dataset: object) -> list[str] | None:
    """The tar files of a WebDataset, or None for any other dataset."""
    is_web_dataset = is_instance(dataset, "webdataset", "DataPipeline")
    return getattr(next(_stages(dataset)), "urls", None) if is_web_dataset else None


def is_resampled(dataset: object) -> bool:
    """Whether a WebDataset draws its tar files with replacement, and so promises no sample once."""
    return any(is_instance(stage, "webdataset", "ResampledShards") for stage in _stages(dataset))


def counts_per_worker(dataset: object) -> bool:
    """Whether a WebDataset has `with_epoch(n)`, under which each worker gives n samples."""
    return any(is_instance(s, "webdataset", "DataPipeline") and s.nsamples > 0 for s in _stages(dataset))


def shuffles_before_it_splits(dataset: object) -> bool:
    """Whether the workers of a WebDataset would each deal out another order of its tar files."""
    stages = list(_stages(dataset))
    names = [getattr(getattr(stage, "f", stage), "__name__", "") for stage in stages]
    before = names.index("split_by_worker") if "split_by_worker" in names else 0
    # `seed=True` becomes the time, as a float.
    by_clock = any(isinstance(getattr(stage, "seed", None), float) for stage in stages[:before])
    return by_clock or any("shuffle" in name for name in names[:before])


def allowed_to_be_empty(dataset: Any) -> Any:
    """Returns `dataset` without its `empty_check`, which fails wherever shards outnumber the tar files."""
    if not is_instance(dataset, "webdataset", "DataPipeline"):
        return dataset
    check = sys.modules["webdataset.compat"].check_empty
    relaxed = copy.copy(dataset)
    relaxed.pipeline = [allowed_to_be_empty(stage) for stage in dataset.pipeline if stage is not check]
    return relaxed


# The loader's process groups and workers.


def group_store(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def group_timeout(group: Any) -> float:
    """The seconds that the user allows the group's collectives."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout.total_seconds()
    except (AttributeError, IndexError, RuntimeError):  # Not every backend has options.
        return group_store(group).timeout.total_seconds()  # type: ignore[attr-defined]


def show_in_worker_info(dataset: object) -> None:
    """Makes `get_worker_info().dataset` the user's, in a worker that runs a wrapper of ours."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


@contextmanager
def worker_deaths_deferred() -> Iterator[Callable[[Iterator[Any]], Any]]:
    """Torch raises a worker's death from a signal handler, in whatever the main thread is doing. Inside
    this, it is raised only by the `next` that is yielded, which gives None at a DataLoader iterator's end.
    """
    is_main, is_waiting = threading.current_thread() is threading.main_thread(), False

    def take(batches: Iterator[Any]) -> Any:
        nonlocal is_waiting
        try:
            is_waiting = True
            signal_handling._error_if_any_worker_fails()
            return next(batches, None)
        finally:
            is_waiting = False

    if not (is_main and hasattr(signal, "SIGCHLD")):
        yield take
        return
    signal_handling._set_SIGCHLD_handler()
    torchs: Any = signal.getsignal(signal.SIGCHLD)
    signal.signal(signal.SIGCHLD, lambda *given: is_waiting and callable(torchs) and torchs(*given))
    try:
        yield take
    finally:
        signal.signal(signal.SIGCHLD, torchs)


def is_worker_death(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid")


def stop_workers(batches: Any) -> None:
    """Ends a DataLoader iterator's workers now. Torch would wait five seconds for each that is busy."""
    if not hasattr(batches, "_workers") or batches._shutdown:
        return
    if batches._worker_pids_set:
        signal_handling._remove_worker_pids(id(batches))
        batches._worker_pids_set = False
    batches._shutdown = True
    for worker in batches._workers:
        worker.kill()
    for worker, queue in zip(batches._workers, batches._index_queues, strict=True):
        worker.join()
        queue.cancel_join_thread()
        queue.close()


def dead_workers(batches: Any) -> list[int]:
    return [
        number
        for number, worker in enumerate(getattr(batches, "_workers", ()))
        if worker.exitcode is not None
    ]


def become_worker(number: int, count: int, seed: int, dataset: Any) -> None:
    """Makes this process a DataLoader's worker for good, but one whose batches need no shared memory."""
    _worker._worker_info = _worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset)
    default_collate_fn_map[torch.Tensor] = _stack_in_own_memory


def _stack_in_own_memory(batch: Any, **options: Any) -> Any:
    return next(iterate_as_worker(map(partial(collate_tensor_fn, **options), [batch]), None))


class WorkerError:
    """An exception, in a form that leaves a worker as torch's own do."""

    def __init__(self, error: Exception) -> None:
        worker: Any = get_worker_info()
        info: Any = type(error), error, error.__traceback__
        self._wrapper = ExceptionWrapper(info, where=f"in DataLoader worker process {worker.id}")

    def unwrap(self) -> Exception:
        try:
            self._wrapper.reraise()
        except Exception as error:
            return error.with_traceback(None)
        raise AssertionError


# The public ways to copy Python's and NumPy's generators take a tenth of a cheap batch's time, so we
# go to their memory, once it has proved to hold what the public ways give.
# A Mersenne Twister is 624 words and a position.
_TWISTER = ctypes.c_uint32 * 625
_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]


def _memory(address: int, words: tuple[int, ...]) -> memoryview | None:
    found = _TWISTER.from_address(address)
    return memoryview(found).cast("B") if tuple(found) == words else None


def _python_memory() -> memoryview | None:
    if type(_PYTHON).__basicsize__ < object.__basicsize__ + ctypes.sizeof(_TWISTER):
        return None
    *words, position = _PYTHON.getstate()[1]
    return _memory(id(_PYTHON) + object.__basicsize__, (position, *words))


@lru_cache(maxsize=4)  # It also keeps the memory's owner alive.
def _numpy_memory(bits: Any) -> memoryview | None:
    if type(bits) is not np.random.MT19937:
        return None
    state = bits.state["state"]
    return _memory(bits.ctypes.state_address, (*state["key"].tolist(), state["pos"]))


def _spare_normal_memory() -> memoryview | None:
    """Where NumPy's global RandomState keeps a flag and a spare draw. A marked twin shows the offset."""
    twin: Any = np.random.RandomState(0)
    twin.set_state((*twin.get_state()[:3], 1, 0.123))
    layout, owner = struct.Struct("id"), np.random.rand.__self__  # type: ignore[attr-defined]
    image = ctypes.string_at(id(twin), type(twin).__basicsize__)
    for offset in range(0, len(image) - layout.size + 1, 8):
        if type(owner) is type(twin) and layout.unpack_from(image, offset) == (1, 0.123):
            return memoryview((ctypes.c_uint8 * layout.size).from_address(id(owner) + offset)).cast("B")
    return None


_PYTHON_MEMORY, _SPARE_NORMAL = _python_memory(), _spare_normal_memory()


def python_state() -> Any:
    return random.getstate() if _PYTHON_MEMORY is None else (_PYTHON_MEMORY.tobytes(), _PYTHON.gauss_next)


def set_python_state(state: Any) -> None:
    if _PYTHON_MEMORY is None:
        random.setstate(state)
    else:
        _PYTHON_MEMORY[:], _PYTHON.gauss_next = state


def numpy_state() -> Any:
    if _SPARE_NORMAL is None or (memory := _numpy_memory(get_bit_generator())) is None:
        return pickle.dumps(np.random.get_state(legacy=False))
    return memory.tobytes(), _SPARE_NORMAL.tobytes()


def set_numpy_state(state: Any) -> None:
    if _SPARE_NORMAL is None or (memory := _numpy_memory(get_bit_generator())) is None:
        np.random.set_state(pickle.loads(state))
    else:
        memory[:], _SPARE_NORMAL[:] = state
