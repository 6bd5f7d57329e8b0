import numpy as np
import torch

from ray_torchsource._columns.pickling import pickle_with_buffers


def test_large_arrays_lie_beside_the_pickle_uncopied_and_load_as_copies():
    value = {"tensor": torch.arange(10_000), "array": np.ones((100, 100)), "small": np.arange(3)}
    pickled = pickle_with_buffers(value)
    assert len(pickled.data) < 1_000
    assert [len(buffer) for buffer in pickled.buffers] == [80_000, 80_000]
    assert np.shares_memory(pickled.load_in_place()["array"], value["array"])
    loaded = pickled.load()
    for name in value:
        np.testing.assert_array_equal(loaded[name], value[name])
        assert not np.shares_memory(loaded[name], value[name])


def test_an_array_that_finds_no_room_stays_in_the_pickle():
    value = [np.full(size, number, np.uint8) for number, size in enumerate([50_000, 60_000, 40_000])]
    pickled = pickle_with_buffers(value, room=90_000)
    assert [len(buffer) for buffer in pickled.buffers] == [50_000, 40_000]
    np.testing.assert_equal(pickled.load(), value)
