"""The notice board of ranks that torchrun has started without a process group."""

from collections import Counter

import torch.distributed as dist

from ray_torchsource._loader import launcher
from ray_torchsource._loader.meeting import Offer
from ray_torchsource._loader.ranks import Ranks


def test_every_rank_gets_the_first_offer_and_the_store_is_left_as_it_was(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(launcher, "_agents_store", lambda process: store)
    offers = [Offer(seed, {"epoch": 3}) for seed in (7, 8, 9)]
    for rank, offer in enumerate(offers):
        monkeypatch.setattr(launcher, "_PASSES", Counter())  # As in a process of its own.
        assert launcher.LauncherBoard(Ranks(rank, 3), "pass").first_offer(offer) == offers[0]
    assert store.num_keys() == 0


def test_a_rank_goes_on_alone_once_the_agent_has_left(monkeypatch):
    def gone(process):
        raise dist.DistNetworkError("Connection refused")

    monkeypatch.setattr(launcher, "_agents_store", gone)
    board = launcher.LauncherBoard(Ranks(1, 2), "pass")
    assert board.first_offer(Offer(7)) == Offer(7)
    assert board.pin("order/0", "12", 2) == "12"
