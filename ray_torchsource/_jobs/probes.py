"""Never mixing two models: a few rows are made again in each run, and compared with what the folder had."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.stored import from_stored
from ray_torchsource._core.fingerprint import fingerprint
from ray_torchsource._jobs.folder.folder import Folder
from ray_torchsource._jobs.keys import Key, digests_of, key_array
from ray_torchsource._jobs.pieces import RAW, Rows, common_schema, conformed
from ray_torchsource._jobs.work import BY_INDEX, BY_POSITION, PROBES, Work

# By field: what must be equal, as text, and floats that must be close. A folder's record holds these.
Values = dict[str, list[Any]]
_NEGLIGIBLE = 1e-6


class Probe(NamedTuple):
    key: Key
    stamp: int
    row: pa.Table
    values: Values


def _values(row: pa.Table) -> Values:
    fields = {name: decode(from_stored(row[name].combine_chunks()))[0] for name in row.column_names}
    leaves = (leaf for name, value in fields.items() for leaf in fingerprint({name: value}).items())
    return {path.removeprefix("sample"): [str(leaf.exact), list(leaf.floats)] for path, leaf in leaves}


class Witness:
    """A probe is scored alone and under fixed draws, so that neither its batch nor chance can change it."""

    def __init__(self, folder: Folder, work: Work, *, verify: bool) -> None:
        self._folder, self._work, self._verify = folder, work, verify
        self._remembered = {(probe["key"], probe["stamp"]): probe["values"] for probe in folder.record.probes}
        self._is_verified, self._is_adopted = not len(folder.finished.keys), False
        self._compared = 0
        self._noise: set[str] = set()
        self._matched: list[Probe] = []

    def check(self, rows: Sequence[Rows]) -> None:
        """Raises if a probe has changed. The first that are sound go into the record, for the next run."""
        by_key = defaultdict(list)
        for one in rows:
            stamp, row = 0 if one.stamps is None else int(one.stamps[0]), one.table.remove_column(0)
            key = one.table.column(0)[0].as_py()
            by_key[key].append(Probe(key, stamp, row, _values(row)))
        probes = [repeats[0] for repeats in by_key.values()]
        self._noise |= self._differing([(same[0].values, same[-1].values) for same in by_key.values()])
        self._check_order(probes)
        if known := [probe for probe in probes if (probe.key, probe.stamp) in self._remembered]:
            self._compare([(self._remembered[p.key, p.stamp], p.values) for p in known], known[0].key)
            self._matched += known
        # One key is too few: its outputs may be zeros under either model.
        if self._compared < PROBES or self._work.key_kind == BY_POSITION:
            self._compare_with_stored([probe for probe in probes if probe not in known])
        if probes and not self._is_adopted and (self._is_verified or self._work.keys is not None):
            self._is_adopted = True
            if len(known) < min(PROBES, len(probes)) and self._folder.record.call != "write_parquet":
                chosen = probes[:PROBES]
                self._folder.record.probes = [
                    {"key": p.key, "stamp": p.stamp, "values": p.values} for p in chosen
                ]

    def _check_order(self, probes: list[Probe]) -> None:
        steady = {str([leaf for path, leaf in p.values.items() if path not in self._noise]) for p in probes}
        if self._verify and self._work.probes and self._noise and len(steady) == 1 < len(probes):
            raise ValueError(
                f"A sample of {self._work.name} gives another row each time it is fetched, and no field "
                "shows that it follows its index. Make __getitem__ go by its index alone, with draws from "
                "the global generators or from one that the dataset holds. If the noise is meant, pass "
                "verify=False."
            )

    def _compare_with_stored(self, probes: list[Probe]) -> None:
        """A stored row was scored in a batch, so fields that batching changes in a probe are passed over."""
        if found := [(probe, pair) for probe in probes if (pair := self._beside_stored(probe))]:
            sound = [pair for probe in self._matched[:PROBES] if (pair := self._beside_stored(probe))]
            self._noise, self._matched = self._noise | self._differing(sound), []
            self._compare([pair for _, pair in found], found[0][0].key)

    def _beside_stored(self, probe: Probe) -> tuple[Values, Values] | None:
        folder = self._folder
        (place,) = folder.finished.keys.find(digests_of(key_array([probe.key])))
        if place < 0 or folder.finished.stamps[place] != probe.stamp:
            return None
        stored = folder.row_at(place)
        stored = stored if folder.record.call == "write_parquet" else stored.remove_column(0)
        row = probe.row.select([name for name in probe.row.column_names if not name.startswith(RAW)])
        try:
            schema = common_schema([stored.schema, row.schema])
        except ValueError:
            return _values(stored), _values(row)
        old, new = _values(conformed(stored, schema)), _values(conformed(row, schema))
        # A model's outputs are padded to their batch.
        padded = {p for p in old.keys() & new if old[p][1] and new[p][1] and old[p][0] != new[p][0]}
        self._noise |= padded if folder.record.call == "predict" else set()
        return old, new

    def _compare(self, pairs: list[tuple[Values, Values]], key: Key) -> None:
        if differing := self._differing(pairs) - self._noise:
            causes = (
                "the model, a transform, postprocess or keep" if self._folder.record.weights else "the data"
            )
            data = (
                ", or the data has"
                if self._folder.record.weights and self._work.key_kind in (BY_INDEX, BY_POSITION)
                else ""
            )
            self._folder.take_back()
            raise self._folder.refusal(
                f"holds other rows than this call gives: {min(differing)} differs for keys such as {key!r}, "
                f"so {causes} has changed{data}"
            )
        self._is_verified, self._compared = True, self._compared + len(pairs)

    def _differing(self, pairs: list[tuple[Values, Values]]) -> set[str]:
        scales: dict[str, float] = defaultdict(float)
        for old, _ in pairs:
            for path, (_, floats) in old.items():
                scales[path] = max([scales[path], *map(abs, floats)])

        def is_close(path: str, old: list[Any], new: list[Any]) -> bool:
            most = self._folder.record.tolerance * scales[path] + _NEGLIGIBLE * bool(
                self._folder.record.weights
            )
            return old[0] == new[0] and all(abs(a - b) <= most for a, b in zip(old[1], new[1], strict=False))

        return {
            path
            for old, new in pairs
            for path in old.keys() | new.keys()
            if path not in old or path not in new or not is_close(path, old[path], new[path])
        }
