import numpy as np
import pytest


@pytest.fixture
def source(tmp_path):
    """Writes a source of `samples` windows at sequence_length=4, whose tokens count up from `first`."""

    def write(name, samples, first=0):
        np.save(tmp_path / f"{name}.npy", np.arange(first, first + 4 * samples + 1, dtype=np.uint32))
        return str(tmp_path / f"{name}.npy")

    return write
