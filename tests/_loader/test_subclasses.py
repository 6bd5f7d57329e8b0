"""Loaders that are no plain DataLoader give their own batches, shared out and resumed."""

from itertools import islice, pairwise

import pytest
import torch
from torch.utils.data import DataLoader

import ray_torchsource as rts
from tests._loader import streams
from tests._loader.data import batches, flat, on_ranks


class Prefetching(DataLoader):
    """It reads one batch ahead, and changes each."""

    def __iter__(self):
        for batch, _ in pairwise([*super().__iter__(), None]):
            yield batch + 100


class Splitting(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield from (batch + 100).chunk(2)


class Joining(DataLoader):
    def __iter__(self):
        batches = super().__iter__()
        for one, other in zip(batches, batches, strict=True):
            yield torch.cat([one, other]) + 100


class ReadingAhead(DataLoader):
    def __iter__(self):
        return iter(list(super().__iter__()))


class Slices(DataLoader):
    def __iter__(self):
        return iter(torch.arange(100, 120).split(2))


def multi_epochs(tars):
    from timm.data.loader import MultiEpochsDataLoader

    return MultiEpochsDataLoader(range(100, 120), batch_size=2, shuffle=True)


def web_loader(tars, workers=0):
    import webdataset

    dataset = streams.web_dataset(tars, 5, length=20).map(lambda number: number + 100)
    return webdataset.WebLoader(dataset, batch_size=2, num_workers=workers, collate_fn=list)


def reshuffled(tars):
    return web_loader(tars, 1).unlisted().shuffle(5).listed(2)


LOADERS = {
    "prefetching": lambda tars: Prefetching(range(20), 2, shuffle=True),
    "splitting": lambda tars: Splitting(range(20), 2, shuffle=True),
    "joining": lambda tars: Joining(range(20), 1, shuffle=True),
    "reading ahead": lambda tars: ReadingAhead(range(100, 120), 2, shuffle=True),
    "slices": lambda tars: Slices(range(1)),
    "timm": multi_epochs,
    "WebLoader": web_loader,
    "WebLoader with stages": reshuffled,
}


@pytest.mark.parametrize("name", LOADERS)
def test_it_gives_its_rows_once_on_two_ranks_and_resumes(name, tars):
    def read():
        loader, resumed = (rts.setup_dataloader(LOADERS[name](tars), seed=0) for _ in range(2))
        first, rest = batches(loader), iter(loader)
        begun = batches(islice(rest, 2))
        resumed.load_state_dict(loader.state_dict())
        resumed.load_state_dict(resumed.state_dict())
        rest = batches(rest)
        assert batches(resumed) == rest
        return first, begun + rest

    for epoch in zip(*on_ranks(2, read), strict=True):
        assert sorted(flat(flat(epoch))) == list(range(100, 120)) and all(epoch)


def test_a_loader_that_starts_again_and_again_gets_the_next_epochs():
    class Endless(DataLoader):
        def __iter__(self):
            while True:
                yield from super().__iter__()

    endless = rts.setup_dataloader(Endless(range(9), 3, shuffle=True), seed=0)
    plain = rts.setup_dataloader(DataLoader(range(9), 3, shuffle=True), seed=0)
    assert batches(islice(endless, 8)) == (batches(plain) + batches(plain) + batches(islice(plain, 2)))
    assert endless.state_dict() == plain.state_dict()
