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
    state, expected = compat.numpy_bits(), np.random.rand(700)
    assert state is not None and compat.numpy_bits() != state
    compat.set_numpy_bits(state)
    assert np.array_equal(np.random.rand(700), expected)
