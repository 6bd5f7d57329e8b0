"""`max_errors`."""

from itertools import islice

import pytest
from torch.utils.data import DataLoader, IterableDataset

import ray_torchsource as rts
from tests._loader.data import Faulty, flat, on_ranks


class Resilient(IterableDataset):
    """Its iterator goes on after an error, as a `map` does."""

    def __init__(self, *given, **options):
        self.samples = Faulty(*given, **options)

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


def setup(dataset, max_errors, **arguments):
    return rts.setup_dataloader(
        DataLoader(dataset, collate_fn=list, **arguments), max_errors=max_errors, seed=0
    )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Faulty, Resilient])
def test_errors_and_nones_are_skipped_logged_and_resumed_past(kind, workers, caplog):
    def make(most=5, workers=workers):
        return setup(kind(30, bad={0, 4, 5}, none={6, 29}), most, batch_size=2, num_workers=workers)

    loader = make()
    whole = list(loader)
    assert sorted(flat(whole)) == sorted({*range(30)} - {0, 4, 5, 6, 29}) and all(whole)
    assert "Skipped sample 4 (" in caplog.text and "OSError: cannot open 4" in caplog.text
    assert list(loader) == whole
    for steps in 2, 7:
        first, second = make(), make()
        seen = list(islice(first, steps))
        second.load_state_dict(first.state_dict())
        assert seen + list(second) == whole
    with pytest.raises(rts.SampleError, match="already skipped max_errors=4"):
        list(make(4, 0))


def test_a_rank_whose_whole_batch_is_bad_repeats_a_sample_of_the_sampler_and_says_so():
    def read():
        loader = setup(Faulty(20, bad={10, 13}), 2, sampler=range(10, 20), batch_size=1)
        return [(batch, loader.repeated) for batch in loader]

    assert on_ranks(2, read) == [
        [([11], 1), ([12], 0), ([14], 0), ([16], 0), ([18], 0)],
        [([11], 0), ([11], 1), ([15], 0), ([17], 0), ([19], 0)],
    ]


def test_drop_last_keeps_its_batch_size():
    loader = setup(Faulty(7, bad={1}), 1, batch_size=3, drop_last=True)
    assert [(batch, loader.repeated) for batch in loader] == [([0, 2, 0], 1), ([3, 4, 5], 0)]


def test_a_generator_that_ends_with_its_error_is_not_taken_for_complete():
    class Generating(Resilient):
        def __iter__(self):
            yield from super().__iter__()

    with pytest.raises(OSError, match="The stream ended with this"):
        list(setup(Generating(30, bad={20}), 5, batch_size=4))
