"""A GPU actor's calls, which overlap. The scorer reads ahead here as it does on a GPU."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
import torch

import ray_torchsource as rts
from ray_torchsource._core.device import one_ahead
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._ray.predict.blocks import BlockPredictor, Scoring
from ray_torchsource._ray.predict.model_thread import ModelThread
from ray_torchsource._scoring import scorer


@pytest.fixture
def copied(monkeypatch):
    """The first value of each batch that has been taken for its copy to the device."""
    values = []
    run_batches = scorer.run_batches

    def noted(batches):
        for batch in batches:
            values.append(int(batch.value[0]))
            yield batch

    def reading_ahead(call, batches, *arguments, **options):
        return one_ahead(run_batches(call, one_ahead(noted(batches)), *arguments, **options))

    monkeypatch.setattr(scorer, "run_batches", reading_ahead)
    return values


class Doubles(torch.nn.Module):
    def __init__(self, on_batch):
        super().__init__()
        self.on_batch = on_batch

    def forward(self, x):
        self.on_batch(int(x[0]))
        return 2 * x


def scored_at_once(blocks, on_batch):
    """A future of each block's rows. All the calls are waiting when the model has loaded."""
    is_loaded = threading.Event()
    scoring = Scoring(2, feature_columns=["x"], keep_columns=["x"])
    model = BlockPredictor(rts.TorchPredictor(Doubles(on_batch)), scoring)
    is_loading = threading.Event()

    def load():
        is_loading.set()
        is_loaded.wait()
        return model

    thread = ModelThread(load)

    def rows(values):
        outputs = thread.outputs_of(pa.table({"x": values}), RandomStream(0))
        return [tuple(row.values()) for table, _ in outputs if table for row in table.to_pylist()]

    futures = []
    with ThreadPoolExecutor(len(blocks)) as calls:
        for earlier, values in enumerate(blocks):
            futures.append(calls.submit(rows, values))
            is_loading.wait()
            while len(thread._waiting) < earlier:
                time.sleep(0.001)
        is_loaded.set()
    return futures


def test_a_block_is_copied_before_the_model_has_begun_the_one_before(copied):
    seen = {}
    threads = set()

    def note(first):
        seen[first] = copied[-1]
        threads.add(threading.get_ident())

    blocks = [[0, 1], [2, 3, 4], [5], [6, 7]]
    futures = scored_at_once(blocks, note)
    assert [future.result() for future in futures] == [[(2 * x, x) for x in block] for block in blocks]
    assert seen == {0: 2, 2: 4, 4: 5, 5: 6, 6: 6}
    assert len(threads) == 1


def test_an_error_is_raised_by_the_call_whose_block_caused_it(copied):
    def refuse_two(first):
        if first == 2:
            raise KeyError(first)

    before, bad, after = scored_at_once([[0, 1], [2, 3], [4, 5]], refuse_two)
    assert isinstance(bad.exception(), KeyError)
    assert before.result() == [(0, 0), (2, 1)]
    assert after.result() == [(8, 4), (10, 5)]


def test_a_call_that_ray_has_given_up_does_not_hold_the_model():
    def many_tables(blocks, watch):
        for block in blocks:
            yield from [block] * 10
            yield None

    thread = ModelThread(lambda: many_tables)
    block = pa.table({"x": [1]})
    given_up = thread.outputs_of(block, RandomStream(0))
    next(given_up)
    given_up.close()
    assert [table for table, _ in thread.outputs_of(block, RandomStream(0))] == [block] * 10 + [None]
