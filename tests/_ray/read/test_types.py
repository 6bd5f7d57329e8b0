"""Every type, from a dataset through real Ray to the consumer."""

import dataclasses
import struct
from decimal import Decimal

import numpy as np
import pytest
import torch

import ray_torchsource as rts
from tests._columns.cases import CASES, assert_same, grid, target

ROWS = 14
EARLY_AND_LATE = {
    "to_tensor": (None, grid(1, 2, 2)),
    "to_big_int": (None, 2**63 - 1),
    "to_target": (None, target(2)),
    "to_ragged": (grid(0, 2, 2), grid(1, 1, 4)),
    "to_null": (grid(0, 2), None),
    "to_words": ([], ["a"]),
    "to_crops": ([], [grid(0, 2)]),
    "to_label": ((grid(0, 2), None), (grid(0, 2), 7)),
    "to_mask": ({"mask": None}, {"mask": grid(0, 2)}),
    "to_cents": (Decimal("1.5"), Decimal("1.55")),
}


class EveryType:
    def __len__(self):
        return ROWS

    def __getitem__(self, i):
        return {name: make(i) for name, (make, _) in CASES.items()}


class LateChange:
    def __len__(self):
        return 4200

    def __getitem__(self, i):
        return {name: values[i >= 3000] for name, values in EARLY_AND_LATE.items()}


def detection_samples():
    return [(grid(i, 3, 2, 2 + i), target(i)) for i in range(5)]


def consumed(data, batch_size=4):
    """Each column's rows, as `iter_torch_batches` gives them."""
    batches = list(rts.iter_torch_batches(data, batch_size=batch_size, device=None))
    return {name: [row for batch in batches for row in batch[name]] for name in batches[0]}


def every_type_expected(names=CASES):
    return {name: [CASES[name][1](i) for i in range(ROWS)] for name in names}


@pytest.fixture(scope="module")
def every_type(_ray):
    return rts.from_torch(EveryType, override_num_blocks=2).materialize()


def test_every_type_reaches_torch_batches_and_rows(cluster, every_type):
    assert_same(consumed(every_type), every_type_expected())
    rows = every_type.take_all()
    assert_same({name: [row[name] for row in rows] for name in CASES}, every_type_expected())


def test_every_type_survives_arrow_and_our_own_stages(cluster, every_type):
    data = every_type.map_batches(lambda table: table, batch_format="pyarrow", batch_size=5)
    formats = ("numpy", "pandas", "torch")
    data = rts.Chain(
        *(rts.BatchMapper(lambda batch: batch, form, batch_size=3) for form in formats)
    ).transform(data)
    assert_same(consumed(data), every_type_expected())


def test_tensors_reach_rays_own_numpy_batches(cluster, every_type):
    names = ["float32", "mask", "complex", "empty", "audio", "palette", "target", "pair", "crops", "text"]
    expected = every_type_expected(names)

    def check(batch):
        assert_same({name: list(batch[name]) for name in names}, expected)
        return {name: batch[name] for name in names[:6]}

    data = every_type.select_columns(names).repartition(1).map_batches(check, batch_size=None)
    assert_same(consumed(data), every_type_expected(names[:6]))


def test_every_type_survives_parquet(cluster, every_type, tmp_path):
    every_type.write_parquet(tmp_path)
    stored = consumed(cluster.data.read_parquet(tmp_path))
    order = np.argsort(stored["naive"])
    assert_same({name: [rows[i] for i in order] for name, rows in stored.items()}, every_type_expected())


def test_empty_arrays_keep_their_shape_and_dtype_in_pandas(cluster, every_type):
    frame = every_type.select_columns(["empty"]).limit(3).to_pandas()
    assert_same(list(frame["empty"]), [np.empty(0, np.float32)] * 3)


def test_ragged_tensors_keep_their_shapes_in_batches_of_two(cluster):
    tensors = [grid(0, 2, 4), grid(1, 3, 4), grid(2, 5, 4)]
    assert_same(consumed(rts.from_torch(tensors), batch_size=2), {"item": tensors})


def test_columns_may_change_late_within_a_block_and_between_tasks(cluster):
    # The first task sees only early rows, the second changes in mid-block.
    data = rts.from_torch(LateChange, override_num_blocks=2).materialize()
    expected = {name: [early] * 3000 + [late] * 1200 for name, (early, late) in EARLY_AND_LATE.items()}
    assert_same(consumed(data, batch_size=256), expected)
    joined_by_ray = data.map_batches(lambda table: table, batch_format="pyarrow", batch_size=4200)
    assert_same(consumed(joined_by_ray, batch_size=256), expected)


@pytest.mark.parametrize("unpack", [True, False])
def test_detection_targets_keep_their_ragged_tensors(cluster, unpack):
    samples = detection_samples()
    got = consumed(rts.from_torch(detection_samples, unpack=unpack, override_num_blocks=2), batch_size=2)
    rows = list(zip(got["item_0"], got["item_1"], strict=True)) if unpack else got["item"]
    assert_same(rows, samples)
    assert all(isinstance(value, torch.Tensor) for _, found in rows for value in found.values())


def test_objects_of_a_local_class_come_back_as_that_class(cluster):
    @dataclasses.dataclass
    class Note:
        text: str

    rows = rts.from_torch(lambda: [(i, Note(str(i))) for i in range(3)]).take_all()
    assert [row["item_1"] for row in rows] == [Note("0"), Note("1"), Note("2")]


def test_torchvision_samples_are_the_arrays_of_their_images(cluster, tmp_path):
    from PIL import Image
    from torchvision.datasets import MNIST, ImageFolder

    pixels = np.random.default_rng(0).integers(0, 256, (4, 28, 28), np.uint8)
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 4, 28, 28) + pixels.tobytes()
        )
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 4) + bytes([7, 2, 1, 0]))
    for i, image in enumerate(pixels):
        folder = tmp_path / "photos" / "ab"[i // 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[: 20 + i]).save(folder / f"{i}.png")

    digits = consumed(rts.from_torch(lambda: MNIST(tmp_path), column_names=("image", "label")))
    assert_same(digits, {"image": list(pixels), "label": [7, 2, 1, 0]})
    photos = consumed(
        rts.from_torch(lambda: ImageFolder(tmp_path / "photos"), column_names=("image", "label"))
    )
    in_colour = [np.repeat(image[: 20 + i, :, None], 3, axis=2) for i, image in enumerate(pixels)]
    assert_same(photos, {"image": in_colour, "label": [0, 0, 1, 1]})


@pytest.mark.parametrize("form", [None, "torch"])
def test_hugging_face_rows_equal_the_datasets_own(cluster, form):
    from datasets import Dataset

    source = Dataset.from_dict(
        {
            "text": ["a", "bé", "", "d", "e"],
            "ids": [[1], [2, 3], [4], [5, 6, 7], [8]],
            "answers": [{"start": [i], "text": ["x"]} for i in range(5)],
            "label": [0, 1, 2**62, 1, 0],
        }
    ).with_format(form)
    assert_same(consumed(rts.from_torch(source)), {name: [row[name] for row in source] for name in source[0]})
