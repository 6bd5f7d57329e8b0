"""`remote_workers` gives the batches that local workers give."""

import os
import pickle
import signal
import threading
import time
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

import ray_torchsource as rts
from tests._loader.data import Faulty, Noisy, Stateful, flat


def as_lists(batch):
    return [field.tolist() for field in batch]


def pair(dataset, *, options=None, **arguments):
    options = {"seed": 3, **(options or {})}
    local = rts.setup_dataloader(DataLoader(dataset, num_workers=2, **arguments), **options)
    return local, rts.setup_dataloader(DataLoader(dataset, **arguments), remote_workers=2, **options)


class Located(Noisy):
    offset = 0

    def __getitem__(self, index):
        index, draw = super().__getitem__(index)
        return index + self.offset, draw, torch.full((5000,), index), get_worker_info().id


def with_process(samples):
    return samples, os.getpid()


def with_pid(samples):
    return [*default_collate(samples), torch.tensor([os.getpid()])]


def test_map_style_batches_draws_and_states_are_those_of_local_workers_and_survive_a_kill(cluster):
    local, remote = pair(dataset := Located(41), batch_size=4, shuffle=True, collate_fn=with_pid)
    epochs = [[as_lists(batch) for batch in remote] for _ in range(2)]
    assert [[batch[:4] for batch in epoch] for epoch in epochs] == [
        [as_lists(b[:4]) for b in local] for _ in range(2)
    ]
    pids = {batch[4][0] for epoch in epochs for batch in epoch}
    assert len(pids) == 2 and os.getpid() not in pids

    dataset.offset = 1000  # New local workers would see this too.
    batches, expected = iter(remote), iter(local)
    for _ in range(3):
        assert as_lists(next(batches)[:4]) == as_lists(next(expected)[:4])
    assert remote.state_dict() == local.state_dict()
    os.kill(pids.pop(), signal.SIGKILL)
    assert [as_lists(batch[:3]) for batch in batches] == [as_lists(batch[:3]) for batch in expected]

    del remote, batches
    deadline, (pid,) = time.monotonic() + 20, pids
    while os.path.exists(f"/proc/{pid}") or cluster.available_resources().get("CPU") != 4:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_split_stream_gives_the_same_batches_resumes_a_local_state_and_survives_a_kill(cluster, tmp_path):
    def note_pid(_):
        (tmp_path / "pid").write_text(str(os.getpid()))

    arguments = {"batch_size": 3, "collate_fn": list, "worker_init_fn": note_pid}
    local, remote = pair(Stateful(91, uneven=True), options={"sharding": "worker_info"}, **arguments)
    assert list(remote) == list(local)
    list(islice(expected := iter(local), 9))
    remote.load_state_dict(local.state_dict())
    first = next(batches := iter(remote))
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert [first, *batches] == list(expected)


def test_errors_and_bad_samples_come_as_from_local_workers(cluster):
    remote = rts.setup_dataloader(
        DataLoader(Faulty(12, bad={2, 9}), 4, collate_fn=list), max_errors=1, remote_workers=1
    )
    batches = iter(remote)
    assert flat(islice(batches, 2)) == [0, 1, 3, 4, 5, 6, 7]
    with pytest.raises(rts.SampleError, match="cannot open 9"):
        next(batches)


def test_a_pickled_loader_starts_remote_workers_of_its_own(cluster):
    loader = rts.setup_dataloader(DataLoader(range(6), 2, collate_fn=with_process), remote_workers=1)
    batches, pids = zip(*pickle.loads(pickle.dumps(loader)), strict=True)
    assert batches == ([0, 1], [2, 3], [4, 5])
    assert os.getpid() not in pids


def test_no_room_or_a_dataset_that_cannot_travel_is_refused_at_once(cluster):
    with pytest.raises(ValueError, match=r"remote_workers=5 needs .* of 4\. Lower it"):
        rts.setup_dataloader(DataLoader(range(9)), remote_workers=5)
    with pytest.raises(TypeError, match=r"cannot be pickled .*lock.*on first use"):
        rts.setup_dataloader(DataLoader([threading.Lock()]), remote_workers=1)
