"""Where a run stands in its datasets: stored in each checkpoint, and restored after a failure."""

import inspect
import json
import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import ray.train
from ray.data import Dataset
from ray.train import Checkpoint

from ray_torchsource._ray import compat
from ray_torchsource._ray.checkpoint.files import Folder
from ray_torchsource._ray.checkpoint.layout import read_run_record, write_run_record
from ray_torchsource._ray.read.datasource import TorchDatasource


class DataPositions:
    """Each dataset's epoch, and the seeds of its reads, which an unseeded read draws anew in each driver."""

    def __init__(self, datasets: Mapping[str, Dataset], *, has_preprocessor: bool) -> None:
        self._note = f"run:{uuid.uuid4().hex}"
        self._has_preprocessor = has_preprocessor
        self._start = {
            name: {"epoch": 0, "seeds": [source._seed for source in _reads(data)]}
            for name, data in datasets.items()
        }

    def around(self, loop: Callable[..., Any]) -> Callable[..., Any]:
        """The training loop, with the position restored before it and added to what it reports."""

        def resumed(*config: Any) -> Any:
            self._follow(ray.train.get_checkpoint())
            return loop(*config)

        resumed.__signature__ = inspect.signature(loop)  # type: ignore[attr-defined]
        resumed.__name__ = getattr(loop, "__name__", "loop")
        return resumed

    def before(self, configure: Callable[..., Any]) -> Callable[..., Any]:
        """`DataConfig.configure`, on datasets that stand where the checkpoint left them."""

        def restored(datasets: Mapping[str, Dataset], *args: Any, **kwargs: Any) -> Any:
            positions = json.loads(compat.recall(self._note) or "{}")
            for name in datasets.keys() & positions.keys():
                compat.set_passes_done(datasets[name], positions[name]["epoch"])
                for source, seed in zip(_reads(datasets[name]), positions[name]["seeds"], strict=False):
                    source._seed = seed if source._options.seed is None else source._seed
            return configure(datasets, *args, **kwargs)

        return restored

    def forget(self) -> None:
        compat.note(self._note, None)

    def _follow(self, last: Checkpoint | None) -> None:
        saved = read_run_record(Folder.at(last.path, last.filesystem)).get("datasets", {}) if last else {}
        start = {name: saved.get(name, position) for name, position in self._start.items()}
        compat.note(self._note, json.dumps(start).encode())
        ended: Counter[str] = Counter()

        def on_report(checkpoint: Checkpoint) -> None:
            now = {name: at | {"epoch": at["epoch"] + ended[name]} for name, at in start.items()}
            record = {"datasets": now, "has_preprocessor": self._has_preprocessor}
            write_run_record(Folder.at(checkpoint.path, checkpoint.filesystem), record)

        compat.watch_train_worker(on_report, lambda name: ended.update([name]))


def _reads(data: Dataset) -> list[TorchDatasource]:
    return [source for source in compat.datasources(data) if isinstance(source, TorchDatasource)]
