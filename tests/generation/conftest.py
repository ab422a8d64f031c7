import pytest

from tests.generation import pretend


@pytest.fixture
def captures(monkeypatch):
    """The loop runs as on a GPU: ahead of the host, in graphs, and with runners kept between calls."""
    return pretend.install(monkeypatch)


@pytest.fixture(params=["eager", "graphs"])
def either_way(request):
    if request.param == "graphs":
        request.getfixturevalue("captures")
