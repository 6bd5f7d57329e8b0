"""Finding shards of a stream that are copies of each other, from the samples that they deliver."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

HEAD_SAMPLES = 256
FEW = 8  # So many samples can be equal by chance.


@dataclass(frozen=True)
class Beginning:
    """The first samples that one shard has delivered, up to `HEAD_SAMPLES`.

    Args:
        shard: Its index.
        samples: For each sample, a digest of each of its fields.
        has_noise: It draws random numbers, and no look has shown whether they only add noise.
    """

    shard: int
    samples: tuple[tuple[int, ...], ...]
    has_noise: bool = False


class Overlaps:
    """Compares each shard's beginning with all others of one pass.

    Equal samples are common in real data, so only what chance cannot explain counts. Constants, labels
    and short cycles never do.
    """

    def __init__(self) -> None:
        self._first_with: dict[Hashable, int] = {}
        self._having: dict[tuple[int, ...], set[int]] = defaultdict(set)

    def add(self, beginning: Beginning) -> int | None:
        """Returns another shard that this one repeats, if there is one."""
        for mark in _marks_of_a_copy(beginning):
            if (other := self._first_with.setdefault(mark, beginning.shard)) != beginning.shard:
                return other
        samples = beginning.samples
        if len(set(samples)) < len(samples):
            return None
        shared = Counter(shard for sample in samples for shard in self._having[sample] - {beginning.shard})
        for sample in samples:
            self._having[sample].add(beginning.shard)
        # Shards that each deal from a shuffle of their own share only a part of their samples.
        allowed = FEW if beginning.has_noise else max(FEW, len(samples) // 2)
        return next((shard for shard, count in shared.most_common(1) if count > allowed), None)


def repeated_rows(name: str, one: int, other: int) -> ValueError:
    return ValueError(
        f"Shards {min(one, other)} and {max(one, other)} of this {name} begin with the same samples, so "
        "rows would be repeated. Take each shard's own share, by shard_index and num_shards or by "
        "get_worker_info(). A factory's random draws are the same in all shards: for data of each "
        "shard's own, seed a generator with shard_index, and for a shuffle that all shards deal from, "
        "with a constant. If samples are equal on purpose, pass verify=False."
    )


def _marks_of_a_copy(beginning: Beginning) -> list[Hashable]:
    """Values that two shards have in common only if one is a copy of the other."""
    samples = beginning.samples
    marks: list[Hashable] = [samples] if _cannot_be_chance(samples) else []
    if beginning.has_noise and len(samples) >= FEW:
        # All shards draw alike up to their first sample, so even noisy copies agree in all of that.
        fields = enumerate(zip(*samples, strict=False))
        marks += [(samples[0], at, values) for at, values in fields if len(set(values)) == len(values)]
    return marks


def _cannot_be_chance(samples: tuple[tuple[int, ...], ...]) -> bool:
    """Whether these are a few distinct samples, or many labels in an order that is no short cycle."""
    if len(samples) < HEAD_SAMPLES // 4:
        return len(set(samples)) == len(samples) >= FEW // 2
    stretches = {samples[at : at + 2 * FEW] for at in range(len(samples) - 2 * FEW)}
    return 2 * len(stretches) > len(samples)
