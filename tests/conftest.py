import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty build cache, at a path with a space."""
    folder = tmp_path / "build cache"
    monkeypatch.setenv("EXTAUTOGRAD_CACHE", str(folder))
    return folder
