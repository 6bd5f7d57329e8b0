"""`skip_first_batches` for our loader."""

import sys
from collections.abc import Iterator
from typing import Any

from ray_torchsource._loader.frameworks.ties import batches_done
from ray_torchsource._loader.indexed import IndexedSource
from ray_torchsource._loader.state import Order, Place
from ray_torchsource._loader.views import public

_REBUILDING = ("skip_first_batches", "prepare_data_loader")


def refuse_rebuilding() -> None:
    """For a loader's `dataset`. It stops accelerate's functions that take a DataLoader apart."""
    frame = sys._getframe(2)
    function = frame.f_code.co_name
    if function in _REBUILDING and frame.f_globals["__name__"] == "accelerate.data_loader":
        raise TypeError(
            f"accelerate's {function}() would build a new DataLoader that knows neither this loader's share "
            f"nor its order. Call accelerator.{function}(loader, ...) on a "
            "ray_torchsource.huggingface.Accelerator, or use ray_torchsource.huggingface.Trainer."
        )


def skip_first_batches(dataloader: Any, num_batches: int = 0, if_too_few: str | None = None) -> Any:
    """As accelerate's function, for a loader of ours too. `RestOfEpoch` explains `if_too_few`."""
    if hasattr(dataloader, "_ties"):
        return RestOfEpoch(dataloader, num_batches, if_too_few)
    import accelerate

    return accelerate.skip_first_batches(dataloader, num_batches)


class RestOfEpoch:
    """A loader's next epoch, from batch `count` on. It has the loader's attributes.

    Batches that a restored state has already passed are among those `count`, and are not skipped twice.
    `if_too_few` is an error's message, for an epoch that turns out to have fewer batches.
    """

    def __init__(self, loader: Any, count: int, if_too_few: str | None = None) -> None:
        self._loader = loader
        self._count = count
        self._if_too_few = if_too_few

    def __getattr__(self, name: str) -> Any:
        return public(self, "_loader", name)

    @property
    def dataset(self) -> Any:
        refuse_rebuilding()
        return self._loader.dataset

    def __repr__(self) -> str:
        return f"RestOfEpoch({self._loader!r}, from batch {self._count})"

    def __len__(self) -> int:
        return max(len(self._loader) - self._count, 0)

    def __iter__(self) -> Iterator[Any]:
        left = self._move_loader()
        for batch in self._loader:
            if left:
                left -= 1
            else:
                yield batch
        if left and self._if_too_few:
            raise ValueError(self._if_too_few)

    def _move_loader(self) -> int:
        """Moves it as far as can be done without reading. It returns how many batches are left to skip."""
        loader = self._loader
        if not self._count:
            return 0
        if loader._ties.refusal:
            raise ValueError(loader._ties.refusal)
        loader._ties.restored = None
        loader._follow_users_epoch()
        now = loader._now
        if now.taken > 1:  # That pass was left, so the next is a new epoch.
            return self._count
        done = batches_done(loader)
        if done is None:  # A state knows better than a count that was made for other batches.
            return 0
        done -= now.taken  # A look at one batch is given again.
        if done == self._count:
            return 0
        if (position := self._position_after_count()) is not None:
            place = Place(now.start.epoch, position)
            loader._move_to(place)
            loader._ties.counted = place, self._count
            return 0
        if done > self._count:
            loader._move_to(Place(now.start.epoch))
            return self._count
        return self._count - done

    def _position_after_count(self) -> int | None:
        """None where only reading tells: in a stream or a sampler, or in the uneven last two steps."""
        loader = self._loader
        source, ranks = loader._now.source, loader._opener.ranks()
        if type(source) is not IndexedSource or source.already_split or loader._options.max_errors:
            return None
        is_computed = source.order in (Order.SEQUENTIAL, Order.SHUFFLED) and loader._seed.value is not None
        if not is_computed or self._count > source.steps(ranks) - 2:
            return None
        return self._count * ranks.count * source._batch_size
