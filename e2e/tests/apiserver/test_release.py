"""The installed chart: its drift, and where its Deployment puts the replicas."""

import re

import pytest

from harness.cluster import OPERATOR, cluster
from harness.plane import NAMESPACE
from support import CHART, until

# The controller that puts this on a cordoned node does not run where nodes are only objects.
CORDONED = "node.kubernetes.io/unschedulable:NoSchedule"


def test_nothing_drifts_from_the_chart(kubernetes):
    values = "--set=operator.replicas=0,node.nodeSelector.none=none"
    render = ["helm", "-n", NAMESPACE, "template", "tranche", CHART, "--dry-run=server", values]
    diff = ["diff", "--server-side", "--field-manager=helm", "-f", "-"]
    changes = kubernetes.kubectl(*diff, stdin=cluster(*render).stdout, check=False)
    assert changes.returncode in (0, 1), changes.stderr
    # Helm adds these as it installs.
    added = "meta.helm.sh|annotations:|generation:|managed-by|labels:"
    changed = re.findall(r"^[-+] .*", changes.stdout, re.MULTILINE)
    assert [line for line in changed if not re.search(added, line)] == []


@pytest.fixture
def replicas(plane, kubernetes):
    """Two, which are only objects. It gives a way to wait for them, which says where they are."""

    def nodes():
        kubernetes.kubectl("rollout", "status", "deployment/tranche-operator", "--timeout=60s")
        pods = until(lambda: len(found := kubernetes.pods("-l", OPERATOR)) == 2 and found)
        return sorted(each["spec"].get("nodeName", "") for each in pods.values())

    platform = ["kubernetes.io/os=linux", "kubernetes.io/arch=amd64"]
    cluster("kubectl", "label", "nodes", "--all", *platform)
    # The scheduler would much rather use the other.
    kubernetes.kubectl("taint", "node", "node2", "example.com/busy:PreferNoSchedule")
    plane.helm_upgrade("operator.replicas=2")
    yield nodes
    plane.helm_upgrade()
    until(lambda: not kubernetes.pods("-l", OPERATOR))


def drain(system, node):
    system.kubectl("taint", "node", node, CORDONED)
    system.kubectl("drain", node, "--timeout=60s")


def test_replicas_stay_apart_through_upgrades_and_share_a_node_only_if_they_must(
    kubernetes, replicas
):
    assert replicas() == ["node1", "node2"]
    kubernetes.kubectl("rollout", "restart", "deployment/tranche-operator")
    assert replicas() == ["node1", "node2"]
    drain(kubernetes, "node2")
    assert replicas() == ["node1", "node1"]


@pytest.mark.slow
def test_they_move_apart_again_after_a_drain(kubernetes, replicas):
    replicas()
    drain(kubernetes, "node2")
    assert replicas() == ["node1", "node1"]
    kubernetes.kubectl("uncordon", "node2")
    kubernetes.kubectl("taint", "node", "node2", f"{CORDONED}-")
    until(lambda: replicas() == ["node1", "node2"], pause=1)
