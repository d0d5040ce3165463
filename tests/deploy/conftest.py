import containers
import pytest
from cluster import Cluster


@pytest.fixture(scope="session", autouse=True)
def network():
    containers.make_network()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster() as cluster:
        cluster.start(tmp_path_factory.mktemp("cluster"))
        yield cluster
