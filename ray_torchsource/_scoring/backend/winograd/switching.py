"""When a network switches to Winograd's kernels."""

import logging
import threading
from collections import Counter
from typing import NamedTuple

import torch

from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._scoring.backend.convolutions import finite_nodes
from ray_torchsource._scoring.backend.fusing import Convolution
from ray_torchsource._scoring.backend.programs import Program
from ray_torchsource._scoring.backend.winograd.kernel import WinogradKernel, filter_bytes, saved_flops

logger = logging.getLogger(__name__)

# Saving these takes as long as the set-up. Compiling the loops holds up the other replicas too.
REPAYING_FLOPS = 16e11
_MOST_FILTER_BYTES = 256 * 2**20  # For one network.
_MOST_THREADS = 2  # The transforms run on one, so with more the direct kernels are as fast.
_LEAST_CALLS = 3  # Before they say what the rest of a job is like.


class _Use(NamedTuple):
    direct: Program
    threads: int


class WinogradSwitch:
    """Counts one network's batches. The first shape that is common enough to repay the set-up gets it.

    Only one shape and one count of threads do, since the filters are large and are laid out for both.
    For any other, oneDNN may lay them out anew in each call, which takes ten times as long as the rest.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: Counter[_Use] = Counter()
        self._rows = 0
        self._chosen: _Use | None = None
        self._faster: Program | None = None

    def instead_of(self, direct: Program, rows: int, expected_rows: int) -> Program | None:
        """The faster program for a batch of so many rows, if there is one.

        Args:
            direct: The float32 program for the batch's shape.
            rows: In the batch.
            expected_rows: In the whole pass, or 0 if that is not known.
        """
        use = _Use(direct, torch.get_num_threads())
        if use.threads > _MOST_THREADS:
            return None
        if self._chooses(use, rows, expected_rows):
            self._faster = _with_winograd(direct)  # Other threads go on with the direct kernels meanwhile.
        return self._faster if use == self._chosen else None

    def _chooses(self, use: _Use, rows: int, expected_rows: int) -> bool:
        with self._lock:
            if self._chosen is not None:
                return False
            self._rows += rows
            self._calls[use] += 1
            if self._calls[use] < _LEAST_CALLS:
                return False
            # Without a known end, at least as many batches are likely to come as have come.
            calls = self._calls[use] * max(1, expected_rows / self._rows - 1)
            if calls * sum(map(saved_flops, _gaining(use.direct))) < REPAYING_FLOPS:
                return False
            self._chosen = use
            return True


def _gaining(program: Program) -> list[Convolution]:
    """The early layers come first, which save the most for each byte of their filters."""
    gaining = []
    room = _MOST_FILTER_BYTES
    for convolution in program.convolutions:
        if saved_flops(convolution) and filter_bytes(convolution) <= room:
            gaining.append(convolution)
            room -= filter_bytes(convolution)
    return gaining


def _with_winograd(direct: Program) -> Program | None:
    try:
        from ray_torchsource._core import jit

        if jit.is_turned_off():
            return None
        finite = finite_nodes(direct.convolutions)
        with onednn.unobserved():
            return direct.with_kernels({each.last: WinogradKernel(each, finite) for each in _gaining(direct)})
    except Exception as error:  # Such as for want of memory. The direct kernels give the same.
        logger.debug("Winograd's kernels could not be set up: %s", error)
        return None
