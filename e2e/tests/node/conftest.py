import pytest

from harness.cluster import Namespace, running_cluster


@pytest.fixture(scope="package")
def kubernetes(worker):
    """The whole cluster, as Tranche's own namespace."""
    with running_cluster("simulated", worker):
        yield Namespace("tranche-system")
