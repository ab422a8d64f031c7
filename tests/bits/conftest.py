import pytest


@pytest.fixture
def running(machine):
    with machine.running():
        yield
