import containers
import pytest


@pytest.fixture(scope="session", autouse=True)
def network():
    containers.make_network()
