"""Keeps a folder's note of progress up to date, seldom enough to cost the job nothing."""

import time
from typing import Any

from ray_torchsource._store.folder import Folder
from ray_torchsource._store.progress import Progress

FIRST_SECONDS = 1.0
SECONDS_BETWEEN_NOTES = 5.0
_MOST_SHARE_OF_THE_TIME = 0.01  # For a slow store, or a record that lists very many failures.


class ProgressMeter:
    """Counts the committed samples of a pass that has `total` to do."""

    def __init__(self, total: int | None) -> None:
        self.samples = 0
        self._total = total
        self._started = time.perf_counter()
        self._due = self._started + FIRST_SECONDS

    def count(self, samples: int) -> None:
        self.samples += samples
        if self._total is not None:  # A stream's last segment may reach past the limit.
            self.samples = min(self.samples, self._total)

    @property
    def is_due(self) -> bool:
        return time.perf_counter() >= self._due

    def note(self, new_rows: int) -> dict[str, Any]:
        seconds = time.perf_counter() - self._started
        return Progress(self.samples, self._total, new_rows, seconds, time.time()).to_json()

    def save(self, folder: Folder, new_rows: int) -> None:
        """Writes the folder's record, with a new note."""
        before = time.perf_counter()
        folder.record.progress = self.note(new_rows)
        folder.save_record()
        now = time.perf_counter()
        self._due = now + max(SECONDS_BETWEEN_NOTES, (now - before) / _MOST_SHARE_OF_THE_TIME)
