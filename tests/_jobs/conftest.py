import pytest

from ray_torchsource._jobs import writing


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(writing, "PART_BYTES", 1)
