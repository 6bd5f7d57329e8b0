import random
import threading
import traceback
from datetime import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

import ray_torchsource as rts
from ray_torchsource._loader.lockstep import try_pack
from ray_torchsource._reading.sameness.sample_digests import stored_checksum
from tests._loader.data import (
    Ids,
    SelfSharding,
    ShuffledIds,
    SizedIds,
    batches,
    flat,
    ids,
    on_ranks,
    pipe,
    setup,
)


def hugging_face(length, shards):
    from datasets import Dataset

    return Dataset.from_dict({"id": range(length)}).to_iterable_dataset(num_shards=shards)


def take_ids(rows):
    return [row["id"] for row in rows]


def assert_refused(loader, message):
    with pytest.raises(ValueError, match=message) as caught:
        ids(loader)
    # The frames hold torch's iterator. Freed by the cycle collector, it would wait 5 s for each worker.
    traceback.clear_frames(caught.tb)


def noisy_collate(samples):
    for _ in range(sum(samples) % 5):
        random.random(), np.random.randn(), torch.rand(())
    return samples


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("make", "sharding"),
    [
        (lambda: Ids(24), "auto"),
        (lambda: ShuffledIds(24), "auto"),
        (lambda: SelfSharding(24), "auto"),
        (lambda: SelfSharding(24), "worker_info"),
        (lambda: pipe(24), "auto"),
        (lambda: IterableWrapper(range(24)).shuffle(), "auto"),
    ],
    ids=["plain", "shuffled", "self-sharding unasked", "self-sharding", "pipe", "pipe without a filter"],
)
def test_two_ranks_get_disjoint_halves(make, sharding, workers):
    def read():
        return ids(
            setup(make(), sharding=sharding, batch_size=2, num_workers=workers, collate_fn=noisy_collate)
        )

    shares = on_ranks(2, read)
    assert sorted(flat(shares)) == list(range(24))
    assert [len(share) for share in shares] == [12, 12]


@pytest.mark.parametrize("shards", [1, 2, 3, 8])
def test_a_hugging_face_stream_feeds_every_rank_whatever_its_shard_count(shards):
    shares = on_ranks(2, lambda: ids(setup(hugging_face(24, shards), num_workers=2, collate_fn=take_ids)))
    assert sorted(flat(shares)) == list(range(24))
    assert min(map(len, shares)) >= 8


def test_a_hugging_face_stream_that_is_split_by_node_is_not_split_again():
    from datasets.distributed import split_dataset_by_node

    def read(rank):
        share = split_dataset_by_node(hugging_face(24, 4), rank, 2)
        return on_ranks(2, lambda: ids(setup(share, num_workers=2, collate_fn=take_ids)))[rank]

    assert sorted(read(0) + read(1)) == list(range(24))


def test_a_shuffled_stream_reshuffles_in_persistent_workers():
    loader = setup(ShuffledIds(24), batch_size=4, num_workers=2, persistent_workers=True)
    first, second = ids(loader), ids(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(24))
    next(iter(loader))
    loader.set_epoch(1)
    assert ids(loader) == second


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 4, 2]), (True, [4, 4, 4])])
def test_workers_tails_are_joined(drop_last, sizes):
    loader = setup(SizedIds(14), batch_size=4, num_workers=2, drop_last=drop_last)
    got = batches(loader)
    assert [len(batch) for batch in got] == sizes and len(loader) == len(sizes)
    assert len(set(flat(got))) == sum(sizes)


def test_a_tail_that_cannot_be_pickled_stays_a_short_batch():
    class Locked(Ids):
        def __iter__(self):
            return ({"id": number, "lock": threading.Lock()} for number in self.ids)

    assert sorted(ids(setup(Locked(7), batch_size=3, num_workers=2, collate_fn=take_ids))) == list(range(7))


def test_it_says_when_every_process_must_read_the_whole_stream(caplog):
    on_ranks(3, lambda: ids(setup(SelfSharding(6), sharding="worker_info")))
    assert "is read" not in caplog.text
    on_ranks(3, lambda: ids(setup(SelfSharding(6))))
    assert caplog.text.count("each sample is read 3 times") == 1


def test_an_empty_stream_gives_no_batch():
    assert batches(setup(Ids(0), num_workers=2)) == batches(setup(Ids(0))) == []


def test_a_stream_that_shuffles_by_the_clock_has_one_reader():
    class OwnGenerator(Ids):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(self.ids))

    assert sorted(ids(setup(OwnGenerator(1000), batch_size=4, num_workers=2))) == list(range(1000))


def test_a_stream_that_never_asks_for_its_worker_is_refused():
    assert_refused(setup(Ids(8), sharding="worker_info", num_workers=2), "without reading get_worker_info")


def test_data_that_is_already_split_is_read_as_by_a_bare_dataloader():
    for make in (lambda: SelfSharding(8), lambda: pipe(8)):
        shares = on_ranks(2, lambda make=make: sorted(ids(setup(make(), sharding="none", num_workers=2))))
        assert shares == [list(range(8))] * 2


def test_workers_that_repeat_each_other_under_sharding_none_are_pointed_out(caplog):
    assert len(ids(setup(Ids(4), sharding="none", num_workers=2))) == 8
    assert "once per worker" in caplog.text


def test_worker_init_fn_sees_the_users_dataset():
    def split(worker_id):
        dataset = get_worker_info().dataset
        dataset.ids = dataset.ids[worker_id::2]

    assert ids(setup(Ids(8), sharding="none", num_workers=2, worker_init_fn=split)) == list(range(8))


@pytest.mark.parametrize("workers", [0, 2])
def test_shards_draw_distinct_and_repeatable_numbers(workers):
    class Draws(SelfSharding):
        def __iter__(self):
            own = list(super().__iter__())
            yield from [-1 - random.getrandbits(31), -1 - own[0], -1]  # Set-up ends with the first sample.
            for _ in own:
                yield from (random.getrandbits(31), np.random.randint(2**31), int(torch.randint(2**31, ())))

    def read():
        return ids(setup(Draws(8), sharding="worker_info", num_workers=workers, batch_size=3))

    draws = flat(on_ranks(2, read))
    assert len({draw for draw in draws if draw < -8}) == 1
    assert len({draw for draw in draws if draw >= 0}) == 24 and flat(on_ranks(2, read)) == draws


def test_a_stream_and_the_training_loop_do_not_disturb_each_others_draws():
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    alone = ids(setup(ShuffledIds(6)))
    seed()
    expected = [(number, draw()) for number in alone]
    seed()
    assert [(int(batch), draw()) for batch in setup(ShuffledIds(6))] == expected


def test_a_streams_set_epoch_is_called():
    class Epochs(IterableDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield self.epoch

    for sharding in ("auto", "none"):
        loader = setup(Epochs(), sharding=sharding, num_workers=1, persistent_workers=True)
        assert ids(loader) + ids(loader) == [0, 1]


def test_a_digest_goes_by_values_of_every_common_kind():
    from PIL import Image

    def samples(n):
        tensor = torch.full((2, 3), n, dtype=torch.bfloat16).T
        return [n, str(n), bytes([n]), tensor, torch.tensor(n), np.full(2, n), Image.new("L", (2, 2), n)]

    for one, same, other in zip(samples(1), samples(1), samples(2), strict=True):
        assert (
            stored_checksum([{"x": one, "y": object()}])
            == stored_checksum([{"x": same, "y": object()}])
            != stored_checksum([other])
        )


def test_a_packed_view_leaves_its_storage_behind():
    assert len(try_pack([torch.zeros(10**6)[:1]])) < 1000


@pytest.mark.parametrize("workers", [0, 2])
def test_parquet_strings_decimals_and_timestamps_arrive_exactly(workers, tmp_path):
    columns = {
        "name": ["é", "", "c\0", "d", "e"],
        "price": [Decimal("12345678901234567890.01") + n for n in range(5)],
        "at": [datetime(2024, 2, 29, 1, 2, 3, n) for n in range(5)],
    }
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")

    def read():
        loader = setup(rts.ParquetDataset(str(tmp_path)), batch_size=2, num_workers=workers)
        return flat(zip(*(batch[name] for name in columns), strict=True) for batch in loader)

    assert sorted(flat(on_ranks(2, read))) == sorted(zip(*columns.values(), strict=True))


@pytest.mark.parametrize("sharding", ["auto", "worker_info"])
def test_a_webdataset_is_sharded_once(sharding, tmp_path):
    import webdataset

    paths = [str(tmp_path / f"{number}.tar") for number in range(4)]
    for number, path in enumerate(paths):
        with webdataset.TarWriter(path) as writer:
            for sample in range(3 * number, 3 * number + 3):
                writer.write({"__key__": str(sample), "cls": sample})

    def read():
        dataset = webdataset.WebDataset(paths, shardshuffle=False).map(lambda row: int(row["cls"]))
        return ids(setup(dataset, sharding=sharding, num_workers=2))

    assert sorted(flat(on_ranks(2, read))) == list(range(12))
