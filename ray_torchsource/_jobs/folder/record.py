"""What a folder remembers beside its rows.

It is JSON in the footer of a Parquet file with the folder's schema and no rows. Polars refuses a folder
that holds any other kind of file, hidden or not.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ray_torchsource._columns.types import FOLDER_VERSION, RECORD
from ray_torchsource._jobs.folder.lock import FolderError
from ray_torchsource._jobs.folder.place import Place

_KEY = b"ray_torchsource.record"


@dataclass
class Record:
    call: str
    key_kind: str | None = None
    contents: str | None = None  # Where keys are indices, a digest of the data.
    shards: int | None = None
    weights: str | None = None
    tolerance: float = 0.0  # The loosest of any run.
    long_text: list[str] | None = None  # Fields that the default `keep` leaves out.
    probes: list[dict[str, Any]] = field(default_factory=list)  # Each with a key, a stamp and its values.
    failed: list[dict[str, Any]] = field(default_factory=list)  # Each with a key and a reason.

    @classmethod
    def read(cls, place: Place) -> "Record":
        with place.open(RECORD) as file:
            fields = json.loads((file.metadata.metadata or {}).get(_KEY, b""))
        if (version := fields.pop("version")) > FOLDER_VERSION:
            raise FolderError(
                f"{place.path} has format version {version}, but this ray-torchsource knows up to "
                f"{FOLDER_VERSION}. Upgrade ray-torchsource."
            )
        return cls(**fields)

    def write(self, place: Place, schema: pa.Schema) -> None:
        text = json.dumps({"version": FOLDER_VERSION, **dataclasses.asdict(self)})
        nothing = pa.table([pa.nulls(0, kind) for kind in schema.types], schema=schema)
        place.publish(place.stage(nothing, notes={_KEY: text.encode()}), RECORD)
