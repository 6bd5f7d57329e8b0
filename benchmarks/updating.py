"""What a whole job costs as its folder grows. Each figure is of a process of its own.

The keys are paths of 32 characters, from a function. Peak memory is the most that the job's process held.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable

import torch

import ray_torchsource as rts
from benchmarks.harness import Row


def path_of(dataset: torch.utils.data.Dataset, index: int) -> str:
    number = int(dataset.numbers[index])
    return f"photos/{number % 1000:04d}/img_{number:012d}.jpg"


class Numbered(torch.utils.data.TensorDataset):
    def __init__(self, numbers: torch.Tensor) -> None:
        super().__init__(numbers)
        self.numbers = numbers.numpy()


class Vectors(torch.utils.data.Dataset):
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.full((16,), index / 7), index % 10


def export(out: str, rows: int, added: int) -> rts.Result:
    numbers = torch.cat([2 * torch.arange(rows), 2 * torch.arange(added) * (rows // 1000) + 1]).sort().values
    return rts.export(Numbered(numbers), out, key=path_of, engine="local")


def predict(out: str, rows: int) -> rts.Result:
    return rts.predict(torch.nn.Linear(16, 512), Vectors(rows), out, engine="local")


def measured(*call: object) -> tuple[float, float, int, int]:
    """Seconds, peak MiB, rows and new rows."""
    started = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks.updating", json.dumps(call)])
    return time.perf_counter() - started, *json.loads(printed)


def run(quick: bool) -> Iterable[Row]:
    rows = 10**5 if quick else 10**7
    with tempfile.TemporaryDirectory() as folder:
        measured("export", f"{folder}/keys", rows, 0)
        seconds, peak, *counts = measured("export", f"{folder}/keys", rows, 1000)
        assert counts == [rows + 1000, 1000]
        title = f"1,000 new keys beside {rows:,} finished ones"
        yield Row(f"{title}: time", seconds, " s", 60, at_most=True)
        yield Row(f"{title}: peak memory", peak, " MiB", 2048, at_most=True)
        few, many = (
            measured("predict", f"{folder}/{count}", count)[1] for count in (rows // 100, rows // 10)
        )
        detail = f"{few:,.0f} MiB for {rows // 100:,} rows of 2 kB, then {many:,.0f} MiB"
        yield Row("peak memory at ten times the rows", many / few, target=1.2, at_most=True, detail=detail)


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    result = globals()[name](*arguments)
    print([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, result.rows, result.new_rows])
