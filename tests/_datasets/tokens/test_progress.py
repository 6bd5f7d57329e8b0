"""A blend keeps its place across stages, epochs and resumes."""

from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

from ray_torchsource import Nanoset
from tests._loader.data import default, flat


def starts(samples):
    return [int(sample["input_ids"][0]) for sample in samples]


def loader(dataset, **arguments):
    return default(dataset, collate_fn=starts, **{"batch_size": 10} | arguments)


@pytest.fixture
def blend(source):
    paths = [source("a", 9000), source("b", 9000, first=10**6)]
    defaults = {"sequence_length": 4, "dataset_weights": [2, 1], "num_samples": 300}
    return lambda **options: Nanoset(paths, **defaults | options)


def test_later_stages_repeat_nothing_until_a_source_is_used_up(source, tmp_path):
    a, b = source("a", 100), source("b", 60, first=1000)
    (tmp_path / "run.yaml").write_text(f"""
parallelism: {{dp: 1}}
tokens: {{sequence_length: 4, train_steps: 160, micro_batch_size: 1, batch_accumulation_per_replica: 1}}
data_stages:
- {{start_training_step: 1, data: {{seed: 1, dataset: {{dataset_path: {{{a}: 0.8, {b}: 0.2}}}}}}}}
- {{start_training_step: 51, data: {{seed: 2, dataset: {{dataset_path: {{{b}: 1, {a}: 1}}}}}}}}
- {{start_training_step: 151, data: {{seed: 3, dataset: {{dataset_path: {a}}}}}}}
""")
    seen = flat(starts(Nanoset.from_config(tmp_path / "run.yaml", stage=stage)) for stage in range(3))
    assert len(set(seen)) == len(seen) == 160


@pytest.mark.parametrize("workers", [0, 1])
def test_each_epoch_goes_on_where_the_last_ended(blend, workers):
    epochs = loader(ConcatDataset([blend()]), num_workers=workers, persistent_workers=bool(workers))
    first, second = flat(epochs), flat(epochs)
    assert first == starts(blend()) and len(set(first + second)) == 600


def test_a_split_keeps_its_members(blend):
    for part in loader(Subset(blend(), range(50))), loader(blend(), sampler=range(50)):
        assert flat(part) == flat(part) == starts(blend())[:50]


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"order": "nanotron"},
        {"sequence_length": 5},
        {"stride": 3},
    ],
    ids=str,
)
def test_a_state_of_another_blend_is_refused(blend, change):
    with pytest.raises(ValueError, match="Nanoset's sources, seed"):
        loader(blend(**change)).load_state_dict(loader(blend()).state_dict())
    with pytest.raises(ValueError, match="other data"):
        loader(ConcatDataset([blend(**change)])).load_state_dict(
            loader(ConcatDataset([blend()])).state_dict()
        )


@settings(max_examples=15)
@given(runs=st.lists(st.tuples(st.integers(1, 900), st.integers(0, 30)), min_size=2, max_size=4))
def test_a_run_that_grows_at_each_resume_repeats_and_skips_nothing(blend, runs):
    size, seen, state = 0, [], None
    for more, steps in runs:
        current = loader(blend(num_samples=(size := size + more)), batch_size=50)
        if state:
            current.load_state_dict(state)
        seen += flat(islice(current, steps))
        state = current.state_dict()
    current.load_state_dict(state)
    seen += flat(current)
    assert sorted(seen) == sorted(starts(blend(num_samples=len(seen)).__getitems__(range(len(seen)))))
