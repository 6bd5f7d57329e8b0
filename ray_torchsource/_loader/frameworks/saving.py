"""A loader's state as a file in a checkpoint's folder, with the count of batches that frameworks go by."""

import json
from pathlib import Path
from typing import Any

from ray_torchsource._loader.frameworks.ties import batches_done


def save(loader: Any, folder: str | Path, number: int = 0) -> None:
    record = {"state": loader.state_dict(), "batches": batches_done(loader), "layout": _layout(loader)}
    _path(folder, number).write_text(json.dumps(record))


def load(loader: Any, folder: str | Path, number: int = 0) -> bool:
    """Says whether the checkpoint has a state. One that a stock class wrote may have none."""
    path = _path(folder, number)
    if not path.exists():
        return False
    record = json.loads(path.read_text())
    loader.load_state_dict(record["state"])
    if record["batches"] is not None and record["layout"] == _layout(loader):
        loader._ties.counted = loader._now.start, record["batches"]
    return True


def _path(folder: str | Path, number: int) -> Path:
    return Path(folder) / f"torchsource_loader_{number}.json"


def _layout(loader: Any) -> dict[str, int | None]:
    return {"ranks": loader._opener.ranks().count, "batch_size": loader.batch_size}
