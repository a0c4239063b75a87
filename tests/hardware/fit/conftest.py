import pytest

from mxemu.hardware.fit.discovery import search


@pytest.fixture
def short_search(monkeypatch):
    """A device with no model uses up the search's whole budget, so give it a small one."""
    monkeypatch.setattr(search, "_WORK_PER_RUN", 5e6)
    monkeypatch.setattr(search, "_LEAST_WORK_PER_SEARCH", 0)
