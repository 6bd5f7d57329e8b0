"""What the model gets, and what is stored."""

import copy
import logging
import subprocess
import sys
import time
from collections import namedtuple

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ray_torchsource as rts
from ray_torchsource._core.device import gpu_type
from tests._jobs.data import Numbers, Stream, column, linear, sharded

Pair = namedtuple("Pair", "x y")
ROWS = range(20)
TRIPLED = {n: [3.0 * n] for n in ROWS}


def predict(*given, **options):
    return rts.predict(*given, **{"engine": "local", **options})


def vector(n):
    return torch.full((2,), float(n))


def test_both_engines_store_the_key_the_outputs_and_the_label_in_order(engine, tmp_path):
    result = rts.predict(linear(), Numbers(), tmp_path / "out", engine=engine, device="cpu", batch_size=8)
    expected = [{"key": n, "predictions": [3.0 * n], "item_1": n % 3} for n in range(50)]
    assert result.to_arrow().to_pylist() == expected
    assert result.to_arrow().schema.field("predictions").type == pa.list_(pa.float32(), 1)
    assert (result.rows, result.new_rows, result.failed) == (50, 50, {})
    assert result.report().rows_predicted == 50 and result.report().bottleneck
    assert (tmp_path / "out" / "_SUCCESS").exists()


def test_both_engines_give_a_split_stream_the_same_keys(engine):
    result = rts.predict(linear, sharded, engine=engine, device="cpu", num_shards=3)
    assert column(result) == {(n % 3 << 40) + n // 3: [3.0 * n] for n in range(60)}


@pytest.mark.parametrize(
    ("sample", "options", "kept"),
    [
        (lambda n: vector(n), {}, []),
        (lambda n: vector(n).numpy(), {}, []),
        (lambda n: Pair(vector(n), f"{n}"), {}, ["y"]),
        (lambda n: [vector(n), n], {"column_names": ("x", "n")}, ["n"]),
        (lambda n: (n, vector(n)), {"inputs": "item_1"}, []),
        (lambda n: {"input": vector(n), "mask": torch.ones(3), "n": torch.tensor(n)}, {}, ["n"]),
        (lambda n: {"x": vector(n), "path": f"{n}.jpg", "essay": "a" * 300, "no": None}, {}, ["path", "no"]),
        (lambda n: {"x": vector(n), "y": torch.ones(2)}, {"inputs": "x", "keep": "y"}, ["y"]),
        (lambda n: {"x": vector(n), "key": 7, "predictions": 1}, {}, ["sample_key", "sample_predictions"]),
        (lambda n: (vector(n), n), {"collate_fn": lambda b: torch.stack([x for x, _ in b])}, ["item_1"]),
        (lambda n: (vector(n), n), {"index_column": "at", "num_workers": 0}, ["item_1", "at"]),
    ],
)
def test_the_input_is_found_and_the_small_fields_are_kept(sample, options, kept):
    result = predict(linear(), [sample(n) for n in ROWS], **options)
    assert column(result) == TRIPLED
    assert result.to_arrow().column_names == ["key", "predictions", *kept]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_list_from_collate_fn_is_told_apart_as_rows_or_as_fields(size):
    class OnRows(nn.Module):
        def forward(self, rows):
            return torch.stack([row.sum() for row in rows])

    data = [(torch.ones(n + 1), n) for n in range(6)]
    for collate in (lambda b: [x for x, _ in b]), (lambda b: [[x for x, _ in b], [y for _, y in b]]):
        assert column(predict(OnRows(), data, collate_fn=collate, batch_size=size)) == {
            n: n + 1 for n in range(6)
        }


def test_a_dataloader_gives_its_dataset_batch_size_and_collate_fn():
    loader = DataLoader(
        Numbers(20),
        batch_size=7,
        shuffle=True,
        collate_fn=lambda b: {"input": torch.stack([x for x, _ in b]), "n": len(b)},
    )
    result = predict(
        linear(), loader, postprocess=lambda out, batch: {"y": out, "n": [batch["n"]] * len(out)}
    )
    assert column(result, "y") == TRIPLED
    assert list(column(result, "n").values()) == [7] * 14 + [6] * 6


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        ([{"a": vector(0), "b": vector(0)}], {}, r"unclear which .* inputs=\['a'\]"),
        ([{"a": vector(0)}], {"inputs": "b"}, r"inputs names \['b'\]"),
        ([{"a": vector(0)}], {"keep": "b"}, r"keep names \['b'\]"),
        ([{"a": vector(0)}], {"key": "b"}, "key='b' is no field"),
        ([{"a": vector(0), "id": 0.5}], {"key": "id"}, "a string or an integer"),
        ([{"a": vector(0), "id": 4}] * 2, {"key": "id"}, "Two samples have the key 4"),
        (Numbers(), {"key": lambda _, index: index // 2}, "Two samples have the key 0"),
        (Numbers(), {"postprocess": lambda out, _: out[:1]}, "returned 1 rows"),
        (Numbers(), {"batch_size": 0}, "batch_size must be"),
        (Numbers(), {"engine": "spark"}, "engine must be one of"),
        (Stream(ROWS), {"key": lambda _, index: index}, "is a stream"),
        (lambda shard_index, num_shards: Stream(ROWS), {}, "begin with the same samples"),
        (5, {}, "not a dataset"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(data, options, words, tmp_path):
    with pytest.raises((ValueError, TypeError), match=words):
        predict(linear(), data, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_the_users_model_and_generators_are_left_as_they_were():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Dropout())
    model[2].eval()
    images, before = torch.rand(40, 3, 24, 24), copy.deepcopy(model).eval()
    tensors, draws, threads = list(model.parameters()), torch.get_rng_state(), torch.get_num_threads()
    result = predict(model, TensorDataset(images), batch_size=8)
    np.testing.assert_allclose(
        np.stack(result.to_pandas()["predictions"]), before(images).detach(), atol=1e-5
    )
    assert [layer.training for layer in model] == [True, True, False, True, True]
    assert all(a is b and a.is_contiguous() for a, b in zip(tensors, model.parameters(), strict=True))
    assert "forward" not in vars(model[1])
    assert torch.equal(draws, torch.get_rng_state()) and torch.get_num_threads() == threads


def test_a_batch_that_runs_out_of_memory_is_halved_and_that_is_said_once(caplog):
    class Small(nn.Module):
        def forward(self, x):
            x += 1
            if len(x) > 5:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return x.sum(1)

    with caplog.at_level(logging.WARNING):
        result = predict(Small(), Numbers(), batch_size=16, postprocess=lambda out, batch: out + batch[1])
    assert column(result) == {n: 2 * n + 2 + n % 3 for n in range(50)}
    assert caplog.text.count("ran out of memory") == 1


def pad(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_without_a_mask_the_batches_are_the_plain_loops(engine, reduce):

    class Reduce(nn.Module):
        def forward(self, x):
            return getattr(x, reduce)(1)

    data = [torch.rand(int(n)) for n in np.random.default_rng(0).integers(1, 200, 300)]
    found = list(
        column(predict(Reduce(), data, collate_fn=pad, batch_size=7, engine=engine, device="cpu")).items()
    )
    expected = torch.cat([Reduce()(batch) for batch in DataLoader(data, 7, collate_fn=pad)])
    assert [key for key, _ in found] == list(range(300))
    np.testing.assert_allclose([value for _, value in found], expected, rtol=1e-5)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_texts_are_batched_by_their_tokens_where_the_mask_shows_them(num_workers):
    shapes = []

    def tokenize(texts):
        words = pad([torch.tensor([len(word) for word in text.split()]) for text in texts])
        return {"input_ids": words, "attention_mask": (words > 0).long()}

    class Letters(nn.Module):
        def forward(self, input_ids, attention_mask):
            shapes.append(input_ids.shape)
            return input_ids.sum(1).float()

    texts = [" ".join(["a"] * 20) + "a" * n if n % 2 else "a" * (40 + n) for n in range(64)]
    found = column(predict(Letters(), texts, collate_fn=tokenize, batch_size=8, num_workers=num_workers))
    assert list(found.items()) == [(n, len(text.replace(" ", ""))) for n, text in enumerate(texts)]
    # The first batch is the plain loop's. The other 28 long texts take four more, which leaves 24 short.
    assert sorted(shapes) == [(8, 1)] * 3 + [(8, 20)] * 5


def test_a_checkpoints_preprocessor_runs_first_at_its_own_batch_size(engine):
    def double(batch):
        assert len(batch["x"]) <= 4
        return {**batch, "x": batch["x"] * 2, "made": batch["y"] + 10}

    checkpoint = rts.TorchCheckpoint.from_model(linear(), preprocessor=rts.BatchMapper(double))
    options = {"column_names": ("x", "y"), "preprocess_batch_size": 4, "device": "cpu"}
    rows = rts.predict(checkpoint, Numbers(20), engine=engine, **options).to_arrow().to_pylist()
    assert rows == [{"key": n, "predictions": [6.0 * n], "y": n % 3, "made": n % 3 + 10} for n in ROWS]


@pytest.mark.parametrize("rows", [slice(None, None, -1), slice(0, None, 2)])
def test_a_preprocessor_that_moves_rows_needs_a_key_column(rows):
    move = rts.BatchMapper(lambda batch: {name: values[rows] for name, values in batch.items()})
    checkpoint = rts.TorchCheckpoint.from_model(linear(), preprocessor=move)
    with pytest.raises(ValueError, match="drops, adds or reorders"):
        predict(checkpoint, Numbers(20))
    found = column(predict(checkpoint, Numbers(20), index_column="at", key="at"))
    assert found == {n: TRIPLED[n] for n in ROWS[rows]}


@pytest.mark.parametrize("change", [lambda x: x, np.sqrt], ids=["as they are", "changed"])
def test_a_preprocessor_that_sorts_tensors_is_refused_and_one_that_changes_them_is_not(change):
    def scored(function):
        checkpoint = rts.TorchCheckpoint.from_model(linear(), preprocessor=rts.BatchMapper(function))
        return predict(checkpoint, [{"x": vector(n * 7 % 20)} for n in ROWS])

    with pytest.raises(ValueError, match="drops, adds or reorders"):
        scored(lambda batch: {"x": change(batch["x"][np.argsort(batch["x"][:, 0])])})
    found = column(scored(lambda batch: {"x": change(batch["x"])}))
    assert found == {n: pytest.approx([3 * change(n * 7 % 20)]) for n in ROWS}


@pytest.mark.parametrize(
    ("kind", "buffers", "seconds"), [("map-style", 1, 0), ("map-style", 150, 0.002), ("stream", 12, 0)]
)
def test_a_dataset_that_refills_its_buffers_gives_each_row_its_own_values(engine, kind, buffers, seconds):
    class Refilling(Numbers):
        ring = torch.zeros(buffers, 2)

        def __getitem__(self, index):
            time.sleep(seconds)
            return self.ring[index % buffers].fill_(index)

    class Streaming(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(Refilling().__getitem__, range(600))

    data = Streaming() if kind == "stream" else Refilling(600)
    assert list(column(predict(linear(), data, engine=engine)).values()) == [[3.0 * n] for n in range(600)]


def test_a_collate_fn_or_model_that_writes_to_its_input_leaves_the_dataset_alone(engine):
    def doubling(samples):
        return torch.stack([sample.mul_(2) for sample in samples])

    class Doubling(nn.Module):
        def forward(self, batch):
            return batch.mul_(2)

    samples = list(torch.arange(6.0)[:, None])
    for model, options in 2 * [(nn.Identity(), {"collate_fn": doubling}), (Doubling(), {})]:
        result = predict(model, samples, engine=engine, device="cpu", batch_size=1, **options)
        assert column(result) == {n: [2.0 * n] for n in range(6)}


@pytest.mark.parametrize(
    ("engine", "num_workers"), [("local", 2), ("local", 0), ("ray", None)], indirect=["engine"]
)
def test_a_dataset_that_ignores_its_index_is_read_in_order_and_never_in_part(engine, num_workers, tmp_path):
    class InTurn(Numbers):
        def __getitem__(self, index):
            self.turn = getattr(self, "turn", -1) + 1
            return vector(self.turn)

    options = {"engine": engine, "device": "cpu", "num_workers": num_workers, "batch_size": 4}
    assert column(predict(linear(), InTurn(20), tmp_path / "out", **options)) == TRIPLED
    with pytest.raises(ValueError, match=r"go by its index alone|ignores its index"):
        predict(linear(), InTurn(30), tmp_path / "out", **options)


def test_a_result_shows_its_counts_and_escapes_a_reason(capsys):
    class Odd(Numbers):
        def __getitem__(self, index):
            if index == 3:
                raise OSError("<script>")
            return super().__getitem__(index)

    result = predict(linear(), Odd(), max_errors=1)
    assert "49 new, 0 kept, 1 failed" in repr(result)
    assert "&lt;script&gt;" in result._repr_html_() and "<script>" not in result._repr_html_()
    assert "Bottleneck: " in capsys.readouterr().err


def test_the_local_engine_imports_no_ray_and_a_writer_no_torch(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")
    script = (
        "import sys, ray_torchsource._jobs.staging; print('torch' in sys.modules);"
        "import torch, ray_torchsource as r;"
        "print(r.predict(torch.nn.Identity(), [1.0, 2.0]).rows, 'ray' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        "False",
        "2",
        "False",
    ]


@pytest.mark.gpu
def test_on_a_gpu_the_rows_are_a_plain_loops_and_the_model_returns_to_the_cpu(caplog):
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 4, 3)).eval()
    images, seen = torch.rand(300, 3, 64, 64), set()

    def hungry(output, batch):
        seen.add((output.device.type, batch[0].device.type))
        torch.empty(2**42 * (len(output) > 20), dtype=torch.uint8, device=output.device)
        return output.mean((2, 3))

    found = np.stack(
        predict(model, TensorDataset(images), postprocess=hungry, batch_size=64).to_pandas()["predictions"]
    )
    np.testing.assert_allclose(found, model(images).mean((2, 3)).detach(), atol=2e-3)
    assert seen == {(gpu_type(), gpu_type())} and caplog.text.count("ran out of memory") == 1
