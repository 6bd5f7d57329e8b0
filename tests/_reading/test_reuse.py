import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from ray_torchsource._reading.reuse import ReuseGuard


@given(st.integers(1, 150), st.integers(1, 150))
def test_the_samples_of_a_run_keep_their_values_whatever_the_number_of_buffers(buffers, rows):
    guard, ring = ReuseGuard(), np.zeros((buffers, 1))
    guard.expect(rows)
    for start in range(0, 600, rows):
        run = []
        for index in range(start, start + rows):
            ring[index % buffers] = index
            run.append(guard.keep(ring[index % buffers]))
        assert np.concatenate(run).tolist() == list(range(start, start + rows))


def test_a_row_of_a_table_is_copied_alone_and_only_at_first():
    guard, rows = ReuseGuard(), list(torch.rand(100, 4))
    guard.expect(16)
    kept = [guard.keep({"x": row})["x"] for row in rows]
    assert kept[0].untyped_storage().nbytes() == 16 and kept[-1] is rows[-1]


def test_a_training_loop_gets_its_own_objects_and_gradients():
    class Vocabulary:
        size = 3

    vocabulary, weight = Vocabulary(), torch.ones(2, requires_grad=True)
    guard, buffer = ReuseGuard(copies_objects=False), torch.zeros(1)
    guard.expect(4)
    kept = [guard.keep((buffer.fill_(number), vocabulary, weight)) for number in range(4)]
    assert [sample[0].item() for sample in kept] == [0, 1, 2, 3]
    assert all(sample[1] is vocabulary and sample[2] is weight for sample in kept)


def test_a_collate_fn_that_alters_its_samples_does_not_make_the_guard_copy_for_good():
    guard = ReuseGuard(copies_objects=False)
    guard.expect(8)
    for start in range(0, 40, 8):
        for sample in [guard.keep({"x": torch.tensor(start + row), "label": row}) for row in range(8)]:
            sample.pop("label")
            sample["x"] += 1
    assert guard.is_idle
