"""Each kind of stream, of the numbers below a length. A `Skip` makes one reader leave one of them out."""

import os
import random
from typing import NamedTuple

from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

MOST = 60


class Skip(NamedTuple):
    """The reader that is `worker` of `rank` fails to read `number`, as after a time-out."""

    number: int | None = None
    rank: int | None = 0
    worker: int = 0

    def __call__(self, number):
        """Whether it is kept."""
        if number != self.number:
            return True
        rank = int(os.environ.get("TEST_RANK", 0))
        return self.rank not in (rank, None) or self.worker != _real_worker()


def _real_worker():
    """Set by `note_worker`, so that asking does not show in `get_worker_info()`."""
    return int(os.environ.get("TEST_WORKER", 0))


def note_worker(number):
    os.environ["TEST_WORKER"] = str(number)


def write_tars(folder):
    """The folder `n` holds the numbers below MOST, in n files."""
    import webdataset

    for count in 1, 2, 5:
        (folder / str(count)).mkdir()
        for part in range(count):
            with webdataset.TarWriter(str(folder / str(count) / f"{part}.tar")) as writer:
                for number in range(part, MOST, count):
                    writer.write({"__key__": f"{number:03}", "cls": number})
    return folder


class Plain(IterableDataset):
    def __init__(self, length, keeps=Skip()):  # noqa: B008
        self.numbers, self.keeps = list(range(length)), keeps

    def __iter__(self):
        return filter(self.keeps, self.order())

    def order(self):
        return self.numbers


class Shuffled(Plain):
    def order(self):
        return random.sample(self.numbers, len(self.numbers))


class InPlace(Plain):
    def __init__(self, *given):
        super().__init__(*given)
        self.rng = random.Random(0)

    def order(self):
        self.rng.shuffle(self.numbers)
        return self.numbers


class ByWorker(Shuffled):
    def order(self):
        worker, numbers = get_worker_info(), super().order()
        return numbers[worker.id :: worker.num_workers] if worker else numbers


def pipe(length, keeps):
    return IterableWrapper(range(length)).shuffle().sharding_filter().filter(keeps)


def rows(length, shards, start=0):
    import datasets

    table = datasets.Dataset.from_dict({"n": range(start, start + length)})
    return table.to_iterable_dataset(num_shards=max(1, min(shards, length)))


def _generate(shards, keeps):
    for shard in shards:
        yield from ({"n": number} for number in shard if keeps(number))


def generated(length, shards, keeps=Skip()):  # noqa: B008
    import datasets

    parts = [tuple(range(part, length, shards)) for part in range(shards)]
    return datasets.IterableDataset.from_generator(_generate, gen_kwargs={"shards": parts, "keeps": keeps})


def web_dataset(tars, shards, length=MOST, keeps=Skip(), **options):  # noqa: B008
    import webdataset

    paths = sorted(map(str, (tars / str(shards)).iterdir()))
    dataset = webdataset.WebDataset(paths, **{"shardshuffle": 100} | options).shuffle(7)
    return dataset.map(lambda sample: int(sample["cls"])).select(lambda n: n < length and keeps(n))


def numbers(samples):
    return [sample["n"] if isinstance(sample, dict) else sample for sample in samples]
