import random

import pytest
import torch
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

import ray_torchsource as rts
from tests._loader.data import batches, flat, ids, on_ranks, pipe


def setup2(datapipe, service=None):
    from torchdata import dataloader2

    services = {
        None: lambda: None,
        "in process": dataloader2.InProcessReadingService,
        "workers": lambda: dataloader2.MultiProcessingReadingService(2),
        "sequence": lambda: dataloader2.SequentialReadingService(
            dataloader2.MultiProcessingReadingService(2)
        ),
    }
    return rts.setup_dataloader(dataloader2.DataLoader2(datapipe, reading_service=services[service]()))


def draw(_):
    return random.getrandbits(40)


@pytest.mark.parametrize("service", [None, "in process", "workers", "sequence"])
def test_ranks_and_workers_get_disjoint_shares_that_reshuffle(service):
    def read():
        loader = setup2(pipe(24).batch(3).map(torch.tensor), service)
        return batches(loader), batches(loader)

    (a0, a1), (b0, b1) = on_ranks(2, read)
    assert sorted(flat(a0 + b0)) == sorted(flat(a1 + b1)) == list(range(24))
    assert a0 != a1 and {len(batch) for batch in a0} == {3}


def test_a_pipe_without_a_filter_is_dealt_to_the_ranks():
    shares = on_ranks(2, lambda: ids(setup2(IterableWrapper(range(10)).shuffle())))
    assert sorted(flat(shares)) == list(range(10))


# On a busy machine, torchdata can wait 20 s for its dispatching process to end.
@pytest.mark.release
def test_a_dispatching_pipe_is_dealt_to_the_ranks():
    def read():
        import torchdata.datapipes.iter  # noqa: F401

        source = IterableWrapper(range(12)).sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
        return ids(setup2(source, "workers"))

    assert sorted(flat(on_ranks(2, read))) == list(range(12))


def test_workers_of_different_ranks_draw_different_numbers():
    assert len(set(flat(on_ranks(2, lambda: ids(setup2(pipe(8).map(draw), "workers")))))) == 8


def test_workers_without_a_filter_are_refused():
    with pytest.raises(ValueError, match=r"IterableWrapper.* no sharding filter"):
        setup2(IterableWrapper(range(10)), "workers")


def test_a_used_dataloader2_is_refused():
    from torchdata.dataloader2 import DataLoader2

    used = DataLoader2(pipe(4))
    list(used)
    with pytest.raises(ValueError, match="Pass a new one"):
        rts.setup_dataloader(used)
