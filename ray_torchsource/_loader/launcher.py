"""Ranks that torchrun has started, and that have no process group.

They can still pin digests on a notice board, in the store of torchrun's own agent. They never wait for each
other there, since a script without a group may rightly let its ranks run apart.
"""

import base64
import functools
import os
import pickle
from collections import Counter
from datetime import timedelta

import torch.distributed as dist

from ray_torchsource._loader.channel import Channel
from ray_torchsource._loader.meeting import Offer
from ray_torchsource._loader.ranks import Ranks

_TIMEOUT = timedelta(seconds=60)
# How many passes of each name this process has made, by which a pass finds its twins.
_PASSES: Counter[str] = Counter()


class LauncherBoard(Channel):
    """It takes its place among the passes when it is first used, which a peek never does."""

    def __init__(self, ranks: Ranks, name: str) -> None:
        self.ranks = ranks
        self._kind = name

    @functools.cached_property
    def name(self) -> str:  # type: ignore[override]
        _PASSES[self._kind] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return f"ray_torchsource/{attempt}/{self._kind}/{_PASSES[self._kind]}"

    @property
    def _store(self) -> dist.Store:  # type: ignore[override]
        return _agents_store(os.getpid())

    def first_offer(self, own: Offer) -> Offer:
        """The offer of the rank that came to this pass first."""
        first = self.pin("offer", base64.b64encode(pickle.dumps(own)).decode(), self.ranks.count)
        return pickle.loads(base64.b64decode(first))

    def pin(self, key: str, text: str, expected: int) -> str:
        try:
            return super().pin(key, text, expected)
        except dist.DistError:  # The agent has left, some minutes after its own ranks had finished.
            return text

    def has_alarm(self) -> bool:
        """The rank that finds a difference raises, and torchrun then ends the others."""
        return False

    def arrive(self) -> None:
        pass

    def wait_for_all(self, patience: float) -> None:
        pass


def has_board(ranks: Ranks) -> bool:
    return (
        ranks.count > 1 and ranks.group is None and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    )


@functools.cache
def _agents_store(process: int) -> dist.Store:
    """One for each process, since a fork cannot share the connection."""
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_TIMEOUT)
