"""How far a run has come. It is a note in the folder's record, for those who watch: no job reads it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

_VERSION = 1


@dataclass(frozen=True)
class Progress:
    """The last run that added rows, as it was at one moment.

    Args:
        samples: How many it had been through.
        total: How many it had to do. None for a stream without a limit.
        new_rows: The rows that it had added or replaced.
        seconds: How long those samples had taken.
        noted_at: That moment by the job's clock, in seconds since 1970.
    """

    samples: int
    total: int | None
    new_rows: int
    seconds: float
    noted_at: float

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds

    def to_json(self) -> dict[str, Any]:
        return {"version": _VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, note: dict[str, Any] | None) -> "Progress | None":
        """None if there is no note, or one of a later version."""
        if note is None or note["version"] > _VERSION:
            return None
        return cls(**{field.name: note[field.name] for field in dataclasses.fields(cls)})
