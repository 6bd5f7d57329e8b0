"""What a whole job costs as its folder and its rows grow. Each figure is of a process of its own.

The keys are paths of 32 characters, from a function, and so are the stamps. The texts have digests, and
their model only counts the rows that it is given. Peak memory is the most that the job's process held.
The model's own is that of a loop which runs it on batches of 16, and keeps nothing.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from typing import NamedTuple

import torch

import ray_torchsource as rts
from benchmarks.harness import Row

TEXT_BATCH = 32
MASK_SIDE = 1000  # Of float32 masks, so 4 MB a row.


def path_of(dataset: torch.utils.data.Dataset, index: int) -> str:
    number = int(dataset.numbers[index])
    return f"photos/{number % 1000:04d}/img_{number:012d}.jpg"


def number_of(dataset: torch.utils.data.Dataset, index: int) -> int:
    return int(dataset.numbers[index])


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


class Growing(Vectors):
    """The first row is tiny, and the others have 4 MB."""

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.rand(MASK_SIDE**2 if index else 1)


class Masks(torch.nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return vectors[:, :1, None] + torch.rand(MASK_SIDE, MASK_SIDE)


class Lengths(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.seen = 0

    def forward(self, text: list[str]) -> torch.Tensor:
        self.seen += len(text)
        return torch.tensor([len(one) for one in text])


def export_keys(out: str, rows: int, added: int) -> int:
    numbers = torch.cat([2 * torch.arange(rows), 2 * torch.arange(added) * (rows // 1000) + 1]).sort().values
    result = rts.export(Numbered(numbers), out, key=path_of, stamp=number_of, engine="local")
    assert result.rows == rows + added
    return result.new_rows


def score_texts(out: str, rows: int, edits: int) -> int:
    texts = [{"id": number, "text": f"Review {number} " * (1 + number % 40)} for number in range(rows)]
    for number in range(edits):
        texts[rows // 200 + number * rows // edits]["text"] += "edited"
    model = Lengths()
    result = rts.predict(model, texts, out, key="id", batch_size=TEXT_BATCH, engine="local")
    found = dict(zip(*result.to_arrow().select(["key", "predictions"]).to_pydict().values(), strict=True))
    assert found == {row["id"]: len(row["text"]) for row in texts}
    return model.seen


def score_vectors(out: str, rows: int) -> int:
    return rts.predict(torch.nn.Linear(16, 512), Vectors(rows), out, engine="local").rows


def score_masks(out: str, rows: int) -> int:
    return rts.predict(Masks(), Vectors(rows), out, engine="local").rows


def loop_over_masks(rows: int) -> int:
    return sum(len(Masks()(vectors)) for vectors, _ in torch.utils.data.DataLoader(Vectors(rows), 16))


def export_growing(out: str, rows: int) -> int:
    return rts.export(Growing(rows), out, engine="local").rows


class Measured(NamedTuple):
    seconds: float
    peak_mib: float
    rows: int


def measured(*call: object) -> Measured:
    started = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks.updating", json.dumps(call)])
    return Measured(time.perf_counter() - started, *json.loads(printed))


def growth(title: str, few: Measured, many: Measured) -> Row:
    detail = f"{few.peak_mib:,.0f} MiB for {few.rows:,} rows, then {many.peak_mib:,.0f} MiB"
    ratio = many.peak_mib / few.peak_mib
    return Row(f"{title}: peak memory at ten times the rows", ratio, target=1.2, at_most=True, detail=detail)


def updates(folder: str, rows: int) -> Iterable[Row]:
    measured("export_keys", f"{folder}/keys", rows, 0)
    added = measured("export_keys", f"{folder}/keys", rows, 1000)
    assert added.rows == 1000
    title = f"1,000 new keys beside {rows:,} finished ones, with stamp="
    yield Row(f"{title}: time", added.seconds, " s", 60, at_most=True)
    yield Row(f"{title}: peak memory", added.peak_mib, " MiB", 2048, at_most=True)

    texts = rows // 100
    first = measured("score_texts", f"{folder}/texts", texts, 0)
    edited = measured("score_texts", f"{folder}/texts", texts, 100)
    title = f"{texts:,} texts after 100 edits: rows that the model sees"
    detail = f"{edited.seconds:.1f} s; the first run took {first.seconds:.1f} s"
    yield Row(title, edited.rows, "", 100 + TEXT_BATCH, at_most=True, detail=detail)


def memory(folder: str, vectors: int, masks: int) -> Iterable[Row]:
    few, many = (measured("score_vectors", f"{folder}/{count}", count) for count in (vectors // 10, vectors))
    yield growth("2 kB of output a row", few, many)
    few, many = (measured("score_masks", f"{folder}/masks{count}", count) for count in (masks // 10, masks))
    yield growth("4 MB of output a row", few, many)
    own = measured("loop_over_masks", masks // 10).peak_mib
    title = f"4 MB of output a row, {masks:,} rows: peak memory above the model's own"
    yield Row(title, many.peak_mib - own, " MiB", 953, at_most=True)
    exported = measured("export_growing", f"{folder}/growing", masks // 4)
    title = f"export of {masks // 4:,} rows of 4 MB after a tiny one: peak memory above that loop's"
    yield Row(title, exported.peak_mib - own, " MiB", 953, at_most=True)


def run(quick: bool) -> Iterable[Row]:
    rows = 10**5 if quick else 10**7
    with tempfile.TemporaryDirectory() as folder:
        yield from updates(folder, rows)
        yield from memory(folder, rows // 10, 40 if quick else 1200)


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    counted = globals()[name](*arguments)
    print([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, counted])
