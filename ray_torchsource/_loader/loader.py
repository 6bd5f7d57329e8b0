"""The loader that users hold: it counts epochs and batches, and leaves the data to a source."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.utils.data import DataLoader, IterableDataset

from ray_torchsource._core.checks import is_instance, one_of, whole_number
from ray_torchsource._core.device import prefetch_to_device, resolve_device
from ray_torchsource._core.torch_compat import prefetching_trainer_epoch
from ray_torchsource._datasets.options import SHARDINGS
from ray_torchsource._loader.dataloader2 import dataloader2_source
from ray_torchsource._loader.indexed import IndexedSource
from ray_torchsource._loader.ranks import Ranks, check_group, find_ranks
from ray_torchsource._loader.readers import stream_for
from ray_torchsource._loader.source import Options, Source
from ray_torchsource._loader.state import UNKNOWN, Place, dump, load
from ray_torchsource._loader.streamed import StreamedSource
from ray_torchsource._loader.workers import Batching


def setup_dataloader(
    loader: DataLoader | Iterable[Any],
    *,
    device: str | torch.device | None = "auto",
    uneven: str = "pad",
    sharding: str = "auto",
    group: ProcessGroup | None = None,
    seed: int = 0,
) -> "Loader":
    """Makes a `DataLoader` or `DataLoader2` give this rank's share of each epoch, on `device`.

    Args:
        loader: A `DataLoader` over any dataset, or an unused `DataLoader2`.
        device: Where batches go. "auto" is this process's CUDA device, if it has one. None moves nothing.
        uneven: Where the ranks' shares differ: "pad" repeats samples, "drop" leaves some out, and "exact"
            lets the ranks take different numbers of steps.
        sharding: "auto"; "worker_info" for a stream that shards itself by `get_worker_info()`; or "none"
            for data that is already split.
        group: The data-parallel process group, where that is not the world.
        seed: Decides the order and the workers' draws. It must be the same on all ranks.
    """
    options = Options(
        uneven=one_of("uneven", uneven, ("pad", "drop", "exact")),
        sharding=one_of("sharding", sharding, SHARDINGS),
        seed=whole_number("seed", seed, minimum=0),
    )
    if device != "auto":
        resolve_device(device)
    return Loader(loader, options, device, check_group(group))


@dataclass(frozen=True)
class EpochSetter:
    """Stands in for `DataLoader.sampler`, where the Trainer and most DDP scripts set the epoch."""

    set_epoch: Callable[[int], None]


class Loader:
    """What `setup_dataloader` returns. Each pass over it is the next epoch.

    Args:
        loader, options, device, group: What `setup_dataloader` was given, once it has checked them.
    """

    def __init__(
        self, loader: Any, options: Options, device: str | torch.device | None, group: ProcessGroup | None
    ) -> None:
        self._source = _source_for(loader, options)
        self._original = loader
        self._seed = options.seed
        self._device = device
        self._group = group
        # Plain integers, since `_position` changes with every batch.
        self._epoch = self._position = self._first = 0
        self._left_in_mid_epoch = False
        self._passes = 0

    @property
    def dataset(self) -> Any:
        return self._original.dataset if isinstance(self._original, DataLoader) else self._original.datapipe

    @property
    def batch_size(self) -> int | None:
        return getattr(self._original, "batch_size", None)

    @property
    def sampler(self) -> EpochSetter:
        """Serves code that calls `loader.sampler.set_epoch(epoch)`."""
        return EpochSetter(self.set_epoch)

    def __repr__(self) -> str:
        return f"Loader({type(self.dataset).__name__}, epoch={self._epoch}, position={self._position})"

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        if (steps := self._source.steps(find_ranks(self._group))) == UNKNOWN:
            raise TypeError(
                "This loader has no len(): its number of batches is known only once they are read."
            )
        return steps

    def __iter__(self) -> Iterator[Any]:
        # A generator does nothing until its first batch is asked for. Lightning calls iter() just to check.
        self._passes += 1
        this_pass = self._passes
        if self._left_in_mid_epoch:
            self._move_to(Place(self._epoch + 1))
        if (trainer_epoch := prefetching_trainer_epoch()) is not None and trainer_epoch > self._epoch:
            self._move_to(Place(trainer_epoch))
        epoch, position = self._epoch, self._position
        # Looked up for each pass: a launcher may start its processes after the loader was made.
        current = self._source.start(Place(epoch, position, self._first), find_ranks(self._group))
        held_back = trainer_epoch is not None
        for batch in self._on_device(current.batches):
            if held_back:
                held_back = False
            else:
                position += current.stride
                self._epoch, self._position, self._first = epoch, position, current.first
                self._left_in_mid_epoch = True
            yield batch
            if self._passes != this_pass:
                raise RuntimeError(
                    "This pass over the loader was ended by a later one, or by load_state_dict(). A loader "
                    "has one position; call setup_dataloader() again to read the data twice at once."
                )
        self._move_to(Place(epoch + 1))

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass epoch `epoch`. A position just restored within that epoch is kept.

        Args:
            epoch: A whole number, from 0.
        """
        epoch = whole_number("epoch", epoch, minimum=0)
        if epoch != self._epoch or self._left_in_mid_epoch:
            self._move_to(Place(epoch))

    def state_dict(self) -> dict[str, int]:
        """A few integers that say where the loader stands, after the last batch that it handed out."""
        ranks = find_ranks(self._group)
        place = Place(self._epoch, self._position, self._first if self._position else 0)
        return dump(place, self._data(ranks), self._source.layout(ranks))

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Makes the next pass go on from a saved position.

        Args:
            state: What `state_dict()` gave. One rank's serves all ranks.
        """
        ranks = find_ranks(self._group)
        self._move_to(load(state, self._data(ranks), self._source.layout(ranks)))
        self._passes += 1

    def _data(self, ranks: Ranks) -> dict[str, int]:
        return {"seed": self._seed, **self._source.data(ranks)}

    def _move_to(self, place: Place) -> None:
        self._epoch, self._position, self._first = place.epoch, place.position, place.first
        self._left_in_mid_epoch = False

    def _on_device(self, batches: Iterator[Any]) -> Iterator[Any]:
        if self._device is None or (self._device == "auto" and not torch.cuda.is_available()):
            return batches
        return prefetch_to_device(batches, resolve_device(self._device))


def _source_for(loader: Any, options: Options) -> Source:
    if isinstance(loader, Loader):
        raise TypeError("This loader is already set up. Pass each DataLoader to setup_dataloader() once.")
    if is_instance(loader, "torchdata.dataloader2", "DataLoader2"):
        return dataloader2_source(loader, options)
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"setup_dataloader() takes a DataLoader or a DataLoader2, but got {type(loader).__name__}. "
            "Wrap a dataset in one: DataLoader(dataset, batch_size=...)."
        )
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise TypeError(
            f"{type(loader).__name__} has an __iter__ of its own, which setup_dataloader() would bypass. "
            "Pass a plain DataLoader, and wrap the result instead."
        )
    if not isinstance(loader.dataset, IterableDataset):
        return IndexedSource(loader, options)
    batching = Batching(loader.batch_size, loader.drop_last, loader.collate_fn)
    return StreamedSource(stream_for(loader.dataset, options.sharding), batching, options, loader)
