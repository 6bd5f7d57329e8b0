"""What a folder remembers beside its rows.

It is JSON in the footer of a Parquet file with the folder's schema and no rows. Polars refuses a folder
that holds any other kind of file, hidden or not.
"""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ray_torchsource._columns.types import FOLDER_VERSION, RECORD
from ray_torchsource._datasets.parquet.files import reading
from ray_torchsource._datasets.parquet.footer import open_parquet
from ray_torchsource._store.lock import FolderError
from ray_torchsource._store.place import Place

_NOTE = b"ray_torchsource.record"


@dataclass
class Record:
    """Every field but `call` is optional, and one that a reader does not know is passed over.

    Args:
        call: "predict", "export" or "write_parquet".
        key_kind: What the keys are, in words, such as "the index".
        shards: How many shards a stream is read in. Keys that are positions count through each.
        is_expanded: Whether a sample has any number of rows, each with its number in the column `chunk`.
        seed: What the samples' random draws follow.
        identity: All that decides a row besides its sample: under "call" the model and the functions,
            and under "data" the dataset's transforms. Under "called" is the first again, as the last run left
            a model that its calls change.
        model_version: The user's word for the identity.
        weights: The digest that stood for the model in version 1. It goes once there is an identity.
        tolerance: How far rounding can move an output, as a share of the largest. The loosest of any run.
        calibration: For a job in int8, the settings of its "layers", and the digest of their "weights".
        long_text: The fields that the default `keep` leaves out.
        resumable_length: The dataset's length, if a killed job can go on without comparing its rows.
        unchecked_from: From this number on, parts were added before a finished batch was made again.
        failed: The samples that were skipped, each with a key and a reason.
        progress: The `Progress` of the last run that added rows.
    """

    call: str
    key_kind: str | None = None
    shards: int | None = None
    is_expanded: bool = False
    seed: int = 0
    identity: dict[str, Any] = field(default_factory=dict)
    model_version: str | None = None
    weights: str | None = None
    tolerance: float = 0.0
    calibration: dict[str, Any] | None = None
    long_text: list[str] | None = None
    resumable_length: int | None = None
    unchecked_from: int | None = None
    failed: list[dict[str, Any]] = field(default_factory=list)
    progress: dict[str, Any] | None = None

    @classmethod
    def read(cls, place: Place) -> "Record":
        """From a folder of any version up to ours."""
        return cls.read_with_schema(place)[0]

    @classmethod
    def read_with_schema(cls, place: Place) -> tuple["Record", pa.Schema]:
        notes, schema = read_notes(place, RECORD)
        with reading(f"{place.path}/{RECORD}"):
            fields = json.loads(notes.get(_NOTE, b""))
        if (version := fields["version"]) > FOLDER_VERSION:
            raise FolderError(
                f"{place.path} has format version {version}, but this ray-torchsource knows up to "
                f"{FOLDER_VERSION}. Upgrade ray-torchsource."
            )
        known = {entry.name for entry in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in fields.items() if name in known}), schema

    def stage(self, place: Place, schema: pa.Schema) -> str:
        text = json.dumps({"version": FOLDER_VERSION, **dataclasses.asdict(self)})
        return stage_notes(place, schema, {_NOTE: text.encode()})


def stage_notes(place: Place, schema: pa.Schema, notes: Mapping[bytes, bytes]) -> str:
    """Stages a Parquet file that has no rows, and these notes in its footer."""
    nothing = pa.table([pa.nulls(0, kind) for kind in schema.types], schema=schema)
    return place.stage(nothing, notes)


def read_notes(place: Place, name: str) -> tuple[dict[bytes, bytes], pa.Schema]:
    """It reads the file in one go, since a job may replace it at any time."""
    content = place.read_bytes(name)
    with reading(f"{place.path}/{name}"):
        file = open_parquet(pa.BufferReader(content))
        return file.metadata.metadata or {}, file.schema_arrow.remove_metadata()
