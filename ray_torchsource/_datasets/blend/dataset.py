"""The dataset: any map-style datasets, in a blended order that a loader's state can take up."""

import json
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from ray_torchsource._core.checks import whole_number
from ray_torchsource._core.fingerprint import checksum
from ray_torchsource._datasets.ahead import Guesser, ReadsAhead, announce_by_part, reads_ahead
from ray_torchsource._datasets.blend.orders import (
    MAX_DRAWS,
    Cursor,
    Indices,
    LazyBlend,
    NanotronBlend,
    Span,
    new_cursor,
)
from ray_torchsource._datasets.blend.resumed import ResumedBlend
from ray_torchsource._datasets.blend.weights import exact_weights
from ray_torchsource._datasets.kinds import MapStyle, is_map_style

Order = LazyBlend | NanotronBlend | ResumedBlend
# By source: its length, and the fields of its cursor. A loader's state holds these as JSON.
Places = dict[str, list[Any]]


class Blend(ReadsAhead, Dataset[Any]):
    """The samples of several map-style datasets, mixed by weight and shuffled, with no index in memory.

    Args:
        datasets: A list of datasets, or a mapping from name to dataset.
        weights: Each one's share of the samples, as a list or by name. Without them, an epoch reads each
            sample once.
        num_samples: The length; by default the sum of the datasets' lengths.
        seed: Picks the order.
    """

    _knows_its_samples = False  # Whether `_recipe` would change with them.

    def __init__(
        self,
        datasets: Sequence[MapStyle] | Mapping[str, MapStyle],
        weights: Sequence[float] | Mapping[str, float] | None = None,
        *,
        num_samples: int | None = None,
        seed: int = 0,
    ) -> None:
        if not (isinstance(datasets, list | tuple | Mapping) and datasets):
            raise TypeError(f"datasets must be a list or a mapping of datasets, but got {datasets!r:.80}.")
        named: Any = datasets if isinstance(datasets, Mapping) else dict(enumerate(datasets))
        self._names, self.datasets = list(named), list(named.values())
        for name, dataset in named.items():
            if not (is_map_style(dataset) and len(dataset)):
                raise ValueError(f"Source {name!r} must be map-style and not empty, but is {dataset!r:.80}.")
        if isinstance(weights, Mapping):
            if weights.keys() != named.keys():
                raise ValueError(f"weights names {list(weights)}, but the sources are {self._names}.")
            weights = [weights[name] for name in self._names]
        labels = [f"source {name!r}" for name in self._names]
        exact = (
            None if weights is None else exact_weights(weights, labels, allow_zero=True, argument="weights")
        )
        self._arrange([len(dataset) for dataset in self.datasets], exact, num_samples, seed)
        if any(map(reads_ahead, self.datasets)):
            self._guesser = Guesser()

    def _arrange(
        self,
        lengths: list[int],
        weights: list[Fraction] | None,
        num_samples: int | None,
        seed: int,
        order: str = "lazy",
        cursors: list[Cursor] | None = None,
    ) -> None:
        """`cursors` say where the stages before this one have left each source."""
        self._size = sum(lengths) if num_samples is None else whole_number("num_samples", num_samples)
        if self._size > MAX_DRAWS:
            raise ValueError(f"num_samples must be at most 2**62, but got {num_samples}.")
        self._lengths, self._num_samples, self._order, self._cursors = lengths, num_samples, order, cursors
        self._weights = weights and [weight / sum(weights) for weight in weights]
        self._seed = seed = whole_number("seed", seed, minimum=0)
        self._anew = (NanotronBlend if order == "nanotron" else LazyBlend)(lengths, weights, seed)
        self._begin_at({})
        self._show(self._current, Span(0, self._size))
        self._anchor = 0, self._span  # An epoch and its span, from which the later ones follow.

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._size:,} samples from {len(self._lengths)} source(s))"

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        sources, samples = self._locate([index])
        self._guess_after([index])
        return self.datasets[sources[0]][int(samples[0])]

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Any]]:
        """Lets a plain `DataLoader` request a batch's samples together, if a source lies in a store.

        It is no method, since our readers seed each sample alone only where a dataset has none.
        """
        if self._guesser is None:
            raise AttributeError("Only a Blend of a dataset in a store has __getitems__.")
        return self._announced_samples

    def _announce(self, indices: Sequence[int]) -> None:
        sources, samples = self._locate(indices)
        announce_by_part(self.datasets, sources.tolist(), samples.tolist())

    def set_epoch(self, epoch: int) -> None:
        """Makes the positions stand for the samples that come after those of epoch `epoch - 1`.

        Args:
            epoch: A whole number, from 0. `setup_dataloader` needs no call.
        """
        self._show(self._current, self._span_of(whole_number("epoch", epoch, minimum=0)))
        self._epoch = epoch  # A loader follows it.

    def source_of(self, index: int) -> tuple[Any, int]:
        """Returns the name or the number of the source that `self[index]` comes from, and its index there.

        Args:
            index: A position in this dataset.
        """
        sources, samples = self._locate([index])
        return self._names[sources[0]], int(samples[0])

    def _locate(self, indices: Sequence[int]) -> tuple[Indices, Indices]:
        size, positions = self._size, list(map(operator.index, indices))
        for position in positions:
            if not -size <= position < size:
                raise IndexError(
                    f"Index {position} is out of range for a {type(self).__name__} of {size} samples."
                )
        wrapped = np.array([position % size for position in positions], dtype=np.int64)
        return self._blend.locate(wrapped, self._span)

    def _span_of(self, epoch: int) -> Span:
        anchored, span = self._anchor
        if epoch != anchored:
            start = span.start + (epoch - anchored) * self._size if epoch > anchored else epoch * self._size
            span = Span(start, self._size)
        if span.start + span.size > MAX_DRAWS:
            raise ValueError(f"Epoch {epoch} would end after 2**62 samples. Lower num_samples.")
        return span

    def _show(self, blend: Order, span: Span) -> None:
        self._blend, self._span = blend, span

    # The rest serves the loader's state.

    @property
    def _source_ids(self) -> list[str]:
        """By which a state knows each source."""
        return list(map(repr, self._names))

    def _recipe(self) -> int:
        """Stands for all that decides the samples, but for their number."""
        return checksum([repr((self._seed, self._weights)), self._lengths, self._source_ids])

    def _rewind(self) -> None:
        """Shows the order that every epoch and stage has under a state of version 1."""
        self._show(self._anew, Span(0, self._size))

    def _begin_at(self, origin: Places) -> None:
        self._origin = origin
        self._current: Order = self._anew
        if origin:
            cursors = [
                Cursor(origin[name][1], origin[name][2], tuple(origin[name][3]))
                if name in origin
                else new_cursor(self._seed, n)
                for n, name in enumerate(self._source_ids)
            ]
            self._current = ResumedBlend(self._lengths, self._weights, self._seed, cursors)
        elif self._cursors:
            self._current = LazyBlend(self._lengths, self._weights, self._seed, self._cursors)

    def _bookmark(self, epoch: int, position: int | None) -> dict[str, Any]:
        """What `_reopen` needs. `position` is None where the samples so far are no run of positions."""
        span, places = self._span_of(epoch), Places()
        if position is not None and not isinstance(self._current, NanotronBlend):
            cursors = self._current.cursors_at(min(position, span.size), span)
            # A source that is left out for a while keeps its place.
            places = self._origin | {
                name: [length, *cursor]
                for name, length, cursor in zip(self._source_ids, self._lengths, cursors, strict=True)
            }
        sources = {
            "fixed": self._fixed(),
            "origin": self._origin,
            "places": places,
            "now": self._source_ids if places else [],
        }
        low, high = span.cuts
        return {
            "blend": self._recipe(),
            "drawn": span.start,
            "low": low,
            "high": high,
            "sources": json.dumps(sources),
        }

    def _fixed(self) -> int:
        return checksum(repr((self._order, self._seed, [cursor[:2] for cursor in self._cursors or ()])))

    def _reopen(
        self, bookmark: Mapping[str, Any], epoch: int, position: int, size: int, *, is_same: bool
    ) -> None:
        """Goes on from `position` in an epoch that had `size` samples. A ValueError says why it cannot."""
        sources = json.loads(bookmark.get("sources", "{}"))
        span = Span(bookmark["drawn"], size, (bookmark["low"], bookmark["high"]))
        if is_same and (size == self._size or (size < self._size and not sources.get("origin"))):
            self._begin_at(sources.get("origin", {}))
            if size != self._size and not isinstance(self._current, ResumedBlend):
                # The window in use must stay as it was, or its samples would be shuffled in again.
                span = Span(span.start, self._size, self._current.window(max(position - 1, 0), span))
        else:
            self._check_sources(sources)
            self._begin_at(sources["places"])
            span = Span(-min(position, self._size), self._size)
        self._anchor = epoch, span

    def _check_sources(self, sources: Mapping[str, Any]) -> None:
        kind, now = type(self).__name__, dict(zip(self._source_ids, self._lengths, strict=True))
        if sources.get("fixed") != self._fixed() or self._order != "lazy":
            raise ValueError(f"the {kind}'s sources, seed, order or windows differ")
        if not (places := sources["places"]):
            raise ValueError(f"the {kind} has changed, which in mid-epoch needs a loader without shuffle")
        for name, length in now.items():
            if name in places and places[name][0] != length:
                raise ValueError(
                    f"the {kind}'s source {name} had {places[name][0]} samples, and has {length}"
                )
        if places.keys().isdisjoint(now):
            raise ValueError(f"the {kind}'s sources, seed, order or windows differ")
        if set(sources["now"]) - now.keys() and now.keys() - places.keys():
            raise ValueError(
                f"the {kind} lacks a source that it had, and has a new one, which may be the same data. "
                "Keep the old source, with the weight 0"
            )
