import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, default_collate

import ray_torchsource as rts
from ray_torchsource._datasets.ahead import Guesser, ReadsAhead
from tests import examples


def of_lengths(lengths):
    """Each token of example n is n + 1."""
    return [{"input_ids": [number + 1] * length} for number, length in enumerate(lengths)]


def rooms_by_best_fit(lengths, row_length):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=row_length)
        if room != row_length:
            rooms.remove(room)
        rooms.append(room - length)
    return sorted(rooms)


def as_lists(row):
    return {name: values.tolist() for name, values in row.items()}


def test_a_row_holds_whole_examples_with_their_own_positions_and_labels():
    data = [{"input_ids": [5, 6, 7], "labels": [5, -100, 7]}, {"input_ids": torch.tensor([8, 9])}]
    (row,) = rts.Packed(data, 7, pad_id=1)
    assert as_lists(row) == {
        "input_ids": [5, 6, 7, 8, 9, 1, 1],
        "labels": [-100, -100, 7, -100, 9, -100, -100],
        "position_ids": [0, 1, 2, 0, 1, 0, 1],
    }
    assert {values.dtype for values in row.values()} == {torch.int64}
    assert data[0]["labels"] == [5, -100, 7]


@settings(max_examples=examples(60, release=1000))
@given(st.data(), st.integers(1, 40))
def test_each_example_is_in_one_row_and_the_rows_are_those_of_best_fit(data, row_length):
    lengths = data.draw(st.lists(st.integers(1, row_length) | st.just(min(3, row_length)), max_size=60))
    packed = rts.Packed(of_lengths(lengths), row_length)
    rows = [packed.examples_of(index) for index in range(len(packed))]
    assert sorted(number for row in rows for number in row) == list(range(len(lengths)))
    rooms = [row_length - sum(lengths[number] for number in row) for row in rows]
    assert sorted(rooms) == rooms_by_best_fit(lengths, row_length)
    for row, numbers, room in zip(packed, rows, rooms, strict=True):
        tokens = [number + 1 for number in numbers for _ in range(lengths[number])]
        assert row["input_ids"].tolist() == tokens + [0] * room


def test_the_plan_never_changes_since_loader_states_count_its_rows():
    packed = rts.Packed(of_lengths([3, 7, 2, 2, 5, 9, 1, 3, 3, 6, 4, 4, 0, 2]), 10)
    rows = [packed.examples_of(row) for row in range(len(packed))]
    assert rows == [[0, 1], [2, 3, 7, 8], [4, 6, 11], [5, 12], [9, 10], [13]]
    assert repr(packed) == "Packed(14 examples in 6 rows of 10 tokens, 15.0% padding)"


def test_with_lengths_no_example_is_fetched_for_the_plan():
    class Unreadable:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            raise AssertionError(index)

    assert len(rts.Packed(Unreadable(), 5, lengths=np.array([2, 3, 5], np.uint16))) == 2


def test_a_dataset_that_draws_has_one_plan_whatever_the_seed_and_leaves_the_seed_alone():
    class Cropped:
        def __len__(self):
            return 30

        def __getitem__(self, index):
            return [1] * random.randint(1, 9)

    plans = []
    for seed in 1, 2:
        random.seed(seed)
        packed = rts.Packed(Cropped(), 10)
        assert random.random() == random.Random(seed).random()
        plans.append([packed.examples_of(row) for row in range(len(packed))])
    assert plans[0] == plans[1]


def test_an_examples_own_padding_is_left_out():
    padded = {"input_ids": torch.tensor([[0, 0, 5, 6]]), "attention_mask": torch.tensor([[0, 0, 1, 1]])}
    (row,) = rts.Packed([padded, padded], 4)
    assert row["input_ids"].tolist() == [5, 6, 5, 6]


def test_a_hugging_face_dataset_gives_the_rows_of_its_list():
    import datasets

    data = of_lengths([3, 1, 4, 1, 5, 0, 2])
    table = datasets.Dataset.from_list(data).add_column("length", [3, 1, 4, 1, 5, 0, 2])
    expected = list(map(as_lists, rts.Packed(data, 6)))
    assert list(map(as_lists, rts.Packed(table, 6))) == expected
    assert list(map(as_lists, rts.Packed(table.with_format("torch"), 6, lengths=table["length"]))) == expected


@pytest.mark.parametrize("stated", [0, 2])
def test_an_example_that_is_longer_than_stated_is_an_error_and_never_cut(stated):
    packed = rts.Packed(of_lengths([2, 3]), 8, lengths=[4, stated])
    with pytest.raises(ValueError, match=f"Example 1 has 3 tokens, but was packed as one of {stated}"):
        packed[0]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (of_lengths([2] * 1500 + [9]), {}, "Example 1500 has 9 tokens, which is more than length=8"),
        (of_lengths([2, 2]), {"lengths": [2, 9]}, "Example 1 has 9 tokens"),
        (of_lengths([2, 2]), {"lengths": [2]}, "lengths has 1 entries, but the dataset has 2"),
        (of_lengths([2]), {"lengths": "length"}, "lengths must be a sequence of whole numbers"),
        (of_lengths([2]), {"lengths": [-2]}, "lengths must be a sequence of whole numbers"),
        (of_lengths([2]), {"pad_id": None}, "pad_id must be a whole number"),
        ([{"text": "a"}], {}, r"Example 0 has no 'input_ids'; its fields are \['text'\]"),
        (["a text"], {}, "'input_ids' of example 0 must be one sequence of whole numbers"),
        ([([1, 2], [1, 2])], {}, "must be one sequence"),
        ([[[1], [1, 2]]], {}, "must be one sequence"),
        ([[0.5]], {}, "must be one sequence"),
        ([{"input_ids": [1, 2], "labels": [1]}], {}, "Example 0 has 2 input_ids, but 1 in 'labels'"),
        (iter([[1]]), {}, "Packed needs a map-style dataset"),
        (Subset(rts.Blend([[[1]]]), [0]), {}, "Pack each source"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rts.Packed(data, 8, **options)


def test_a_blend_of_packed_sources_resumes_with_each_example_once():
    sources = [rts.Packed(of_lengths([1, 2, 3, 4] * 6)[start : start + 12], 5) for start in (0, 12)]

    def setup():
        return rts.setup_dataloader(DataLoader(rts.Blend(sources), 2))

    first = setup()
    batches = [next(iter(first))]
    resumed = setup()
    resumed.load_state_dict(first.state_dict())
    batches += resumed
    starts = [batch["input_ids"][batch["position_ids"] == 0] for batch in batches]
    assert sorted(torch.cat(starts).tolist()) == list(range(1, 25))


def test_a_dataset_in_a_store_is_told_of_the_examples_of_later_rows():
    class InAStore(ReadsAhead, list):
        def _announce(self, indices):
            announced.update(indices)

    announced = set()
    source = InAStore(of_lengths([2] * 40))
    source._guesser = Guesser()
    loader = rts.setup_dataloader(DataLoader(rts.Packed(source, 4), 2, shuffle=True))
    read = [batch["input_ids"].unique() - 1 for batch in islice(loader, 3)]
    assert announced > set(torch.cat(read).tolist())


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_batchs_loss_is_that_of_its_examples_one_by_one(family, attention):
    from tests.frameworks.language_model import chats, loss_one_by_one, model_of

    model = model_of(family, attn_implementation=attention)
    batch = default_collate(list(rts.Packed(chats(), 16)))
    assert model(**batch, use_cache=False).loss.item() == pytest.approx(loss_one_by_one(model, chats()), 1e-6)
