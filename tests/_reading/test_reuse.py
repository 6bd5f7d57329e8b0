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
