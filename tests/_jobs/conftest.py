import pytest

from ray_torchsource._jobs import sizing, writing


@pytest.fixture
def small_parts(monkeypatch):
    """Each batch of the local engine becomes a part."""
    monkeypatch.setattr(writing, "PART_BYTES", 1)
    monkeypatch.setattr(sizing, "_SMALL_BATCHES", 1)
