"""Putting the ranks' reports together, in a folder that one rank now has to itself."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ray_torchsource._store.folder import Folder
from ray_torchsource._store.keys import Indices
from ray_torchsource._store.shares import Finding, Report


def still_holds(report: Report, folder: Folder) -> bool:
    """Whether the parts that it speaks of are as they were. A part can only lose samples."""
    samples = {part.name: part.samples for part in folder.finished.parts}
    return all(samples.get(name) == len(findings.found) for name, findings in report.parts.items())


class Tally:
    """What some reports, which cover all the data, say about the folder's samples, by their numbers.

    Attributes:
        current: Their rows are right.
        repeated: Those of them whose key another has too.
        outdated: They fail today.
        gone: No rank has seen their key.
    """

    def __init__(self, folder: Folder, reports: Sequence[Report]) -> None:
        self._folder = folder
        self._reports = reports
        parts = folder.finished.parts
        starts = np.cumsum([0, *(part.samples for part in parts)])
        self._start_of = {part.name: int(start) for part, start in zip(parts, starts, strict=False)}

        # Ranks of another launch may have scored a sample too. The last row of a key stands for all of them.
        last = folder.finished.keys.last_places()
        self.current = self._numbers(Finding.CURRENT)
        times_current = np.bincount(last[self.current], minlength=len(last))
        self.repeated = self.current[times_current[last[self.current]] > 1]
        is_unclaimed = times_current == 0
        is_unclaimed[folder.finished.keys.repeats] = False
        is_outdated = np.zeros(len(last), bool)
        is_outdated[last[self._numbers(Finding.OUTDATED)]] = True
        self.outdated = np.flatnonzero(is_unclaimed & is_outdated)
        self.gone = np.flatnonzero(is_unclaimed & ~is_outdated)

    def _numbers(self, finding: Finding) -> Indices:
        found = [np.empty(0, np.int64)]
        for report in self._reports:
            for name, findings in report.parts.items():
                found.append(self._start_of[name] + np.flatnonzero(findings.found == finding))
        return np.concatenate(found)

    def rows_of(self, numbers: Indices) -> int:
        return int(self._folder.finished.row_counts(numbers).sum())

    def repeated_key(self) -> pa.Scalar:
        return self._folder.finished.keys_of(self.repeated[:1])[0]

    def apply(self, *, keeps_gone: bool) -> None:
        """Tells the folder which samples to drop, and which take other stamps."""
        stays = np.zeros(len(self._folder.finished), bool)
        stays[self.current] = True
        stays[self.gone] = keeps_gone
        self._folder.drop_only(np.flatnonzero(~stays))
        for report in self._reports:
            for name, findings in report.parts.items():
                samples = np.flatnonzero(findings.stamps)
                self._folder.restamp(self._start_of[name] + samples, findings.stamps[samples])
