import random

import numpy as np

from ray_torchsource._loader import compat


def test_pythons_generator_is_copied_through_its_memory():
    state, public = compat.python_state(), random.getstate()
    random.gauss()
    assert isinstance(state[0], bytes) and compat.python_state() != state
    compat.set_python_state(state)
    assert random.getstate() == public


def test_numpys_generator_is_copied_through_its_memory():
    np.random.seed(0), np.random.randn()  # It now holds a spare normal draw.
    state, expected = compat.numpy_state(), [np.random.randn()]
    assert isinstance(state, tuple) and compat.numpy_state() != state
    expected += np.random.randn(700).tolist()
    compat.set_numpy_state(state)
    assert np.random.randn(701).tolist() == expected
