"""Fetching one sample in the same way in every process, to compare two builds of a dataset."""

from typing import Any, NamedTuple

from ray_torchsource._core.fingerprint import Fingerprint, fingerprint
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import GENERATORS, DrawWatch, Generators, RandomStream, seed_all
from ray_torchsource._datasets.kinds import MapStyle
from ray_torchsource._reading.crashes import CrashLog
from ray_torchsource._reading.reader import SampleReader
from ray_torchsource._reading.samples import is_good


class Probe(NamedTuple):
    sample: Any
    fingerprint: Fingerprint | None  # None where the sample failed.
    draws: frozenset[str]


def probe(dataset: MapStyle, index: int, own: Generators, crashes: CrashLog | None = None) -> Probe:
    """Fetches a sample under seeds that are the same in every process. It reseeds `own`, the dataset's."""
    with RandomStream(mix(index)):
        seed_all(mix(index), own)
        watch = DrawWatch({**GENERATORS, **own})
        (sample,) = SampleReader(dataset, crashes=crashes).read([index])
        return Probe(sample, fingerprint(sample) if is_good(sample) else None, frozenset(watch.drawn()))
