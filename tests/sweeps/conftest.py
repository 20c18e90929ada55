import pytest

from bvd_torch.sweeps import tasks


@pytest.fixture
def trained(monkeypatch):
    """The ranges of members that get trained. Files would not show a shard that is trained twice and stored once."""
    ranges, real = [], tasks.measure_members
    monkeypatch.setattr(tasks, "measure_members", lambda *given: ranges.append(given[3]) or real(*given))
    return ranges
