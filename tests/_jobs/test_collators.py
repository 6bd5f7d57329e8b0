"""Each output stays with its sample, whatever the collator does."""

import logging
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, default_collate

from tests._jobs.data import column, predict

_lengths = np.random.default_rng(0).integers(1, 9, 300)
RAGGED = [torch.arange(1.0, length + 1) + 10 * n for n, length in enumerate(_lengths)]
SUMS = {n: row.sum().item() for n, row in enumerate(RAGGED)}


class Sum(nn.Module):
    """Of each row, in the order in which the batch holds them."""

    def forward(self, x):
        if isinstance(x, nn.utils.rnn.PackedSequence):
            x, _ = pad_packed_sequence(x, batch_first=True)
        return torch.stack([row.sum() for row in x])


def padded(samples):
    return pad_sequence(samples, batch_first=True)


def sorted_in_place(samples):
    samples.sort(key=len, reverse=True)
    return padded(samples), torch.tensor([len(sample) for sample in samples])


def sorted_beside_unsorted_ids(samples):
    return {"x": padded(sorted(samples, key=len)), "ids": [int(sample[0]) for sample in samples]}


class Holder:
    def __init__(self, samples):
        self.rows = sorted(samples, key=len)

    def __iter__(self):
        return iter(self.rows)


WHOLE_BATCHES = {
    "in place": sorted_in_place,
    "a copy": lambda samples: padded(sorted(samples, key=len)),
    "packed": lambda samples: pack_sequence(sorted(samples, key=len, reverse=True)),
    "packed in any order": lambda samples: pack_sequence(samples, enforce_sorted=False),
    "left padding": lambda s: pad_sequence(sorted(s, key=len), batch_first=True, padding_side="left"),
    "a list": lambda samples: sorted(samples, key=len),
    "unsorted ids": sorted_beside_unsorted_ids,
    "an object": Holder,
    "unstable": lambda s: padded([s[row] for row in torch.tensor([*map(len, s)]).sort(descending=True)[1]]),
    "reversed ties": lambda samples: padded(sorted(samples, key=len)[::-1]),
    "reversed": lambda samples: padded(samples[::-1]),
    "turned": lambda samples: padded(samples[1:] + samples[:1]),
    "shuffled": lambda samples: padded(random.sample(samples, len(samples))),
}
ONE_BY_ONE = {
    "reversed, with ids": lambda s: (padded(s[::-1]), torch.stack([sample[0] for sample in s[::-1]])),
    "shuffled, with noise": lambda s: (padded(random.sample(s, len(s))), torch.rand(len(s))),
    "repeats the first": lambda samples: padded([samples[0], *samples[:-1]]),
    "drops the last": lambda samples: padded(samples[:-1] or samples),
}


@pytest.mark.parametrize("name", WHOLE_BATCHES)
def test_a_collator_that_sorts_keeps_its_batches_whole(name, caplog):
    result = predict(Sum(), RAGGED, collate_fn=WHOLE_BATCHES[name], postprocess=with_batch_size)
    assert list(column(result, "y").items()) == list(SUMS.items())
    assert set(column(result, "rows").values()) == {32, 300 % 32} and not caplog.text


def with_batch_size(output, batch):
    return {"y": output, "rows": [len(output)] * len(output)}


@pytest.mark.parametrize("size", [2, 32])
@pytest.mark.parametrize("name", ONE_BY_ONE)
def test_a_collator_whose_order_is_not_certain_gets_one_sample_a_batch(name, size, caplog):
    with caplog.at_level(logging.WARNING):
        result = predict(Sum(), RAGGED, collate_fn=ONE_BY_ONE[name], batch_size=size)
    assert column(result) == SUMS
    assert caplog.text.count("in a batch of its own") == 1


@pytest.mark.parametrize("collate", [sorted_in_place, ONE_BY_ONE["reversed, with ids"]])
def test_on_either_engine(collate, engine):
    assert column(predict(Sum(), RAGGED, collate_fn=collate, engine=engine)) == SUMS


def test_a_postprocess_that_undoes_the_sorting_itself_is_not_undone_again():
    def collate(samples):
        order = sorted(range(len(samples)), key=lambda row: -len(samples[row]))
        return {"x": padded([samples[row] for row in order]), "back": torch.tensor(order).argsort()}

    result = predict(Sum(), RAGGED, collate_fn=collate, postprocess=lambda y, batch: y[batch["back"]])
    assert column(result) == SUMS


class Bags(nn.Module):
    def forward(self, values, offsets):
        return torch.stack([bag.sum() for bag in values.tensor_split(offsets[1:])])


class TimeMajor(nn.Module):
    def forward(self, x):
        return x.mean(0)


def bags(samples):
    return {"values": torch.cat(samples), "offsets": torch.tensor([0, *map(len, samples[:-1])]).cumsum(0)}


@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize(
    ("model", "collate"),
    [
        (Bags(), bags),
        (TimeMajor(), pad_sequence),
        (Sum(), lambda samples: padded(samples).unsqueeze(1)),
        (Sum(), lambda samples: padded(samples) / padded(samples).max()),
        (Sum(), lambda samples: padded(samples) - padded(samples).mean()),
        (Sum(), lambda samples: padded([sample.mul_(2) for sample in samples])),
    ],
)
def test_a_collator_that_keeps_the_order_gives_the_plain_loops_batches(model, collate, size, caplog):
    loader = DataLoader([row.clone() for row in RAGGED], size, collate_fn=collate)
    expected = torch.cat([model(**batch) if isinstance(batch, dict) else model(batch) for batch in loader])
    found = column(predict(model, RAGGED, collate_fn=collate, batch_size=size))
    np.testing.assert_allclose(list(found.values()), expected, rtol=1e-5, atol=1e-3)
    assert not caplog.text


def test_a_collator_that_drops_a_sample_has_that_sample_named():
    def without_the_short(samples):
        return padded([sample for sample in samples if len(sample) > 1])

    result = predict(Sum(), RAGGED, collate_fn=without_the_short, max_errors=300)
    assert set(result.failed) == {n for n, row in enumerate(RAGGED) if len(row) == 1}
    assert column(result) == {n: total for n, total in SUMS.items() if n not in result.failed}


def test_samples_that_cannot_leave_their_worker_are_still_split():
    class Local:
        def __init__(self, n):
            self.n = n

    class Picky(Sum):
        def forward(self, x):
            assert not (x == 5).any()
            return super().forward(x)

    def collate(samples):
        return torch.tensor([[float(sample.n)] for sample in samples])

    data = [(lambda: None, Local(n)) for n in range(9)]
    result = predict(Picky(), data, collate_fn=lambda b: collate([s for _, s in b]), max_errors=1)
    assert (column(result), list(result.failed)) == ({n: n for n in range(9) if n != 5}, [5])


def test_a_slow_model_on_regrouped_samples_stores_them_in_the_datasets_order(tmp_path, monkeypatch):
    from ray_torchsource._jobs import cutting, scoring

    class Slow(nn.Module):
        def forward(self, x, attention_mask):
            time.sleep(0.02)
            return x.sum(1)

    def masked(samples):
        return {"x": padded(samples), "attention_mask": padded(samples) > 0}

    monkeypatch.setattr(scoring, "_LONGEST_SEGMENT_SECONDS", 0.01)
    for output_bytes in scoring.OUTPUT_BYTES, 1:
        monkeypatch.setattr(scoring, "OUTPUT_BYTES", output_bytes)
        monkeypatch.setattr(cutting, "OUTPUT_BYTES", output_bytes)
        result = predict(Slow(), RAGGED[:12], tmp_path / str(output_bytes), collate_fn=masked, batch_size=3)
        assert list(column(result).items()) == list(SUMS.items())[:12]


def test_getitems_that_gives_a_collated_batch_is_not_taken_for_samples(engine):
    class Collating:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return tuple(float(8 * index + field) for field in range(8))

        def __getitems__(self, indices):
            return default_collate([self[index] for index in indices])

    rows = predict(nn.Identity(), Collating(), batch_size=8, engine=engine).to_arrow().to_pylist()
    assert [list(row.values())[1:] for row in rows] == [list(Collating()[n]) for n in range(8)]


@pytest.mark.parametrize("name", ["per_sample_loss", "gloss", "loss"])
@pytest.mark.release_on_ray
def test_a_squeezed_output_keeps_its_last_row_whatever_its_name(name, engine):
    def squeezed(output, batch):
        return {name: output[:, None].squeeze(), "y": output, "mean": output.mean()}

    result = predict(Sum(), torch.arange(10.0).view(5, 2), batch_size=4, postprocess=squeezed, engine=engine)
    assert result.to_arrow().column_names == ["key", name, "y"]
    assert list(column(result, name).values()) == [1, 5, 9, 13, 17]


HELPERS = {
    "a causal mask": lambda samples: torch.ones(2 * [max(map(len, samples))]).tril(),
    "ends": lambda samples: torch.tensor([*map(len, samples)]).cumsum(0),
    "boxes": lambda s: torch.cat([torch.stack([torch.full_like(x, n), x], 1) for n, x in enumerate(s)]),
    "a joined text": lambda samples: ", ".join(str(sample.tolist()) for sample in samples),
}


@pytest.mark.parametrize("name", HELPERS)
def test_a_field_without_a_row_for_each_sample_leaves_the_batches_whole(name):
    result = predict(
        Sum(), RAGGED, collate_fn=lambda s: (padded(s), HELPERS[name](s)), postprocess=with_batch_size
    )
    assert (column(result, "y"), set(column(result, "rows").values())) == (SUMS, {32, 300 % 32})


def test_sorted_numbers_that_rise_from_zero_do_not_pass_for_offsets():
    def collate(samples):
        return default_collate(sorted(samples, key=lambda sample: sample["x"]))

    data = [{"x": n, "weight": 1.0} for n in (3, 0, 2, 1)]
    assert list(column(predict(Sum(), data, collate_fn=collate)).values()) == [3, 0, 2, 1]


def test_a_collator_may_fill_one_buffer_in_every_call():
    buffer = torch.zeros(4, 1)

    def collate(samples):
        return torch.stack(samples, out=buffer[: len(samples)])

    found = column(predict(Sum(), torch.arange(8.0)[:, None], collate_fn=collate, batch_size=4))
    assert found == {n: n for n in range(8)}


class Tokens(nn.Module):
    """An output for each token, which depends on its position."""

    def forward(self, x, attention_mask):
        return (x + torch.arange(x.shape[1]))[..., None]


def masked_sum(output, batch):
    return (output[..., 0] * batch["attention_mask"]).sum(1)


@pytest.mark.parametrize(
    ("side", "postprocess"),
    [
        ("right", masked_sum),
        ("right", lambda output, batch: output[:, 0]),
        ("right", lambda output, batch: output.mean(1)),
        ("right", None),
        ("left", masked_sum),
    ],
    ids=["masked", "first token", "unmasked", "every token", "padded in front"],
)
def test_regrouping_by_length_changes_no_output(side, postprocess, engine):
    def collate(samples):
        x = pad_sequence(samples, batch_first=True, padding_side=side)
        return {"x": x, "attention_mask": x > 0}

    batches = DataLoader(RAGGED[:64], 4, collate_fn=collate)
    outputs = [(postprocess or (lambda y, _: y))(Tokens()(**batch), batch) for batch in batches]
    found = column(predict(Tokens(), batches, postprocess=postprocess, engine=engine))
    assert list(found.values()) == [row for output in outputs for row in output.tolist()]


def test_a_dataloaders_default_makes_a_field_of_each_entry_of_a_list():
    class FirstTwo(nn.Module):
        def forward(self, v):
            assert not (v[0] == 5).any()
            return v[0] + v[1]

    loader = DataLoader([{"v": [n, 100.0, 3.0, 4.0]} for n in range(8)], 4)
    assert column(predict(FirstTwo(), loader, max_errors=1)) == {n: 100 + n for n in range(8) if n != 5}


def test_a_squeezed_list_keeps_its_last_row():
    def listed(output, batch):
        return {"listed": output.squeeze().tolist(), "y": output}

    result = predict(Sum(), torch.arange(5.0)[:, None], batch_size=4, postprocess=listed)
    assert list(column(result, "listed").values()) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("batch_size", [None, 16])
def test_only_default_batches_follow_a_budget_of_tokens(batch_size):
    lengths = np.random.default_rng(0).choice([2, 10, 100], 256, p=[0.6, 0.3, 0.1]).tolist()
    shapes = []

    def collate(samples):
        return {"x": padded(samples), "attention_mask": padded(samples) > 0}

    def postprocess(output, batch):
        shapes.append(batch["x"].shape)
        return masked_sum(output, batch)

    samples = [torch.ones(length) for length in lengths]
    result = predict(Tokens(), samples, collate_fn=collate, postprocess=postprocess, batch_size=batch_size)
    assert list(column(result).values()) == [sum(range(1, length + 1)) for length in lengths]
    if batch_size:
        assert {rows for rows, _ in shapes} == {batch_size}
    else:  # The first batch is a plain one.
        assert max(rows * length for rows, length in shapes[1:]) <= 16 * np.mean(lengths)
        assert max(rows for rows, _ in shapes) > 32


def test_sorted_samples_whose_padding_shows_keep_the_plain_batches():
    def collate(samples):
        return {"x": padded(samples), "attention_mask": padded(samples) > 0}

    samples = [torch.ones(400 // number) for number in range(1, 129)]
    expected = [Tokens()(**batch).amax(1) for batch in DataLoader(samples, 32, collate_fn=collate)]
    result = predict(Tokens(), samples, collate_fn=collate, postprocess=lambda output, batch: output.amax(1))
    assert list(column(result).values()) == torch.cat(expected).tolist()
