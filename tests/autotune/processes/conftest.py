import pytest

from support.forking import fork_workers


@pytest.fixture(autouse=True)
def _forked(monkeypatch):
    fork_workers(monkeypatch)
