"""There are two nodes, as in the whole cluster: node1 with two cards of 24 GiB, and node2 with one
of 80 GiB. One replica of the operator runs, with its scheduler."""

import pytest

from harness.cluster import Namespace
from harness.plane import NAMESPACE, running_plane


@pytest.fixture(scope="package")
def control_plane(worker):
    with running_plane(f"{worker}-plane") as plane:
        plane.install()
        plane.start_replica(0)
        plane.kubelets.start()
        yield plane


@pytest.fixture(scope="package")
def kubernetes(control_plane):
    return Namespace(NAMESPACE)


@pytest.fixture(autouse=True)
def plane(control_plane):
    """Whatever a test does to the nodes or the replicas is undone before the next."""
    control_plane.reset_nodes({"node1": [24, 24], "node2": [80]})
    control_plane.reset_replicas()
    return control_plane
