"""An epoch that reaches the persistent workers of a plain DataLoader."""

import os
from multiprocessing import RawArray
from multiprocessing.context import get_spawning_popen
from typing import Any

from torch.utils.data import get_worker_info

from ray_torchsource._core.permutation import mix

_SLOTS = 128


class Epoch:
    """A worker's first pass takes the epoch that it was started with, and later ones the owner's latest.

    Workers that took different epochs for one pass would lose and repeat rows. So each notes its choice in
    shared memory, where cell 0 is the owner's epoch and a (pass, epoch) pair follows for each worker.
    """

    def __init__(self) -> None:
        self._value, self._passes, self._follows = 0, 0, True
        self._share()

    def _share(self) -> None:
        self._owner, self._cells = os.getpid(), RawArray("Q", 1 + 2 * _SLOTS)
        self._cells[0] = self._value

    def __getstate__(self) -> dict[str, Any]:
        # Only a process that is being started can be given the memory. Any other copy is on its own.
        return vars(self) if get_spawning_popen() else {**vars(self), "_owner": None, "_cells": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._cells is None:
            self._share()

    def set(self, epoch: int) -> None:
        self._value, self._follows = epoch, get_worker_info() is None
        if self._follows and self._owner != os.getpid():
            self._share()
        elif self._follows:
            self._cells[0] = epoch

    def of_next_pass(self, dataset: object) -> int:
        worker = get_worker_info()
        if worker is None or not self._follows or self._owner == os.getpid():
            return self._value
        self._passes += 1
        if self._passes > 1 and worker.dataset is not dataset:
            # A wrapper may start more passes in one worker than in another, so their counts do not match.
            if self._cells[0] != self._value:
                raise RuntimeError(
                    f"set_epoch({self._cells[0]}) cannot reach a ParquetDataset inside another dataset in "
                    "running workers. Use rts.setup_dataloader, or persistent_workers=False."
                )
        elif self._passes > 1:
            tag, slot = mix(worker.seed - worker.id, self._passes), 1 + 2 * (worker.id % _SLOTS)
            self._value = min(self._chosen(tag), default=self._cells[0])
            self._cells[slot + 1] = self._value
            self._cells[slot] = tag
            if self._chosen(tag) - {self._value}:
                raise RuntimeError(
                    "set_epoch was called while the DataLoader's workers were starting a pass, and they took "
                    "different epochs. Call it before iter(loader)."
                )
        return self._value

    def _chosen(self, tag: int) -> frozenset[int]:
        cells = self._cells[:]
        return frozenset(epoch for other, epoch in zip(cells[1::2], cells[2::2], strict=True) if other == tag)
