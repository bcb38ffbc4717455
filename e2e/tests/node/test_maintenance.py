"""Maintenance, and drivers that are replaced or newer than the guard."""

import contextlib
import time

import pytest

from harness.cluster import cluster, container, labelled, ours, pod, send_signal
from harness.node import DRIVER, Node
from support import until


@pytest.fixture
def node(kubernetes):
    return Node(kubernetes)


@contextlib.contextmanager
def maintenance(node):
    try:
        node.kubectl("annotate", "tranche.dev/maintenance=true")
        until(lambda: not node.holds_the_driver())
        node.shows("Maintenance")
        yield
    finally:
        node.kubectl("annotate", "tranche.dev/maintenance-")
    node.shows()


def test_maintenance_frees_the_driver_forgets_errors_and_evicts_nobody(node, team):
    team.apply(node.pod_on_card("stays", 1))
    team.held("stays")
    try:
        node.tell_nvml("0 xid 48")
        node.shows(withheld=[(0, "Unhealthy")])
        assert node.holds_the_driver()
        with maintenance(node):
            assert "exit code 3" in team.run_in("stays", "gpu-hold", "20Gi").stderr
    finally:
        node.tell_nvml()
    assert team.staying() == {"stays"}


@pytest.mark.slow
def test_pods_run_on_through_a_restart_of_the_kubelet_during_maintenance(node, team):
    shares = {"annotations": ours(containers="first,app"), "node": "node1"}
    first = container("first", command=["true"])
    team.apply(pod("p", "2Gi", initContainers=[first], **shares), pod("ends", "1Gi", node="node1"))
    team.held("p"), team.held("ends")
    team.kubectl("wait", "--for=condition=Ready", "pods", "--all", "--timeout=60s")
    with maintenance(node):
        cluster("restart", "node1", "kubelet")
        # The kubelet admits pods in the order of their making.
        team.apply(pod("later", node="node1", containers=[container(command=["sleep", "999"])]))
        until(lambda: team.phase("later") == "Running")
        assert (team.phase("p"), team.phase("ends")) == ("Running", "Running")
        assert not node.holds_the_driver()
        send_signal(team.get("pod", "ends"), "KILL", "app")
        team.event("ends", "the node shares no GPU for now")

    def restarted():
        (status,) = team.get("pod", "ends")["status"]["containerStatuses"]
        return status["ready"] and status["restartCount"] == 1

    until(restarted)
    assert team.get("pod", "p")["status"]["containerStatuses"][0]["restartCount"] == 0


def controlled_by(owner, manifest):
    """A bare pod would not be evicted for a driver upgrade."""
    reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return {**manifest, "metadata": {**manifest["metadata"], "ownerReferences": [reference]}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label", "during", "after"),
    [
        ("nvidia.com/gpu-driver-upgrade-state", "pod-deletion-required", "validation-required"),
        ("nvidia.com/gpu.deploy.container-toolkit", "paused-for-driver-upgrade", "true"),
    ],
)
def test_a_driver_upgrade_by_the_gpu_operator_goes_through(node, team, label, during, after):
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "b"}}
    team.apply(
        {**budget, "spec": {"minAvailable": 1, "selector": {"matchLabels": {"safe": "yes"}}}}
    )
    team.kubectl("create", "configmap", "owner")
    owner = team.get("configmap", "owner")
    team.apply(
        controlled_by(owner, pod("here", "1Gi", node="node1")),
        controlled_by(owner, labelled(pod("safe", "1Gi", node="node1"), safe="yes")),
        pod("there", "1Gi", node="node2"),
    )
    team.kubectl("wait", "--for=condition=Ready", "pods", "--all", "--timeout=60s")
    before = node.agent()
    try:
        node.kubectl("label", f"{label}={during}")
        until(lambda: not node.holds_the_driver())
        node.shows("DriverChange")
        # Its driver's pod can restart with no upgrade, and then the node is not cordoned.
        assert team.staying() == {"here", "safe", "there"}
        team.kubectl("cordon", "node1")
        until(lambda: team.pods().keys() == {"safe", "there"})
        team.why("here", "its node's GPU driver is being upgraded")
        team.kubectl("delete", "pdb", "b")
        until(lambda: team.pods().keys() == {"there"})

        cluster("on", "node1", "rm", "-r", DRIVER)
        node.kubectl("label", f"{label}={after}")
        team.kubectl("uncordon", "node1")
        node.shows("NoDriver")
        team.apply(pod("new", "2Gi", node="node1"))
        node.install_driver("590.1")
        assert team.held("new") == (1, 2048) and node.shows()["driverVersion"] == "590.1"
        team.kubectl("delete", "pods", "--all")
    finally:
        node.kubectl("label", f"{label}-")
        team.kubectl("uncordon", "node1")
        node.install_driver("580.178.04")
    # With no word from anyone, it notices that its driver's files have gone.
    until(lambda: node.status().get("driverVersion") == "580.178.04")
    assert (
        node.system.get("pod", before["metadata"]["name"])["status"]["containerStatuses"][0][
            "containerID"
        ]
        == before["status"]["containerStatuses"][0]["containerID"]
    )


@pytest.mark.slow
def test_the_self_test_takes_only_a_shared_card_and_pauses_after_a_failure(node):
    def message(reason, unshared):
        status = node.shows(reason, [(number, "NotChosen") for number in unshared])
        return status["conditions"][0]["message"]

    def failures():
        logs = node.system.kubectl("logs", node.agent()["metadata"]["name"]).stdout
        return logs.count("the self-test failed")

    before = failures()
    try:
        node.kubectl("annotate", "tranche.dev/cards=1")
        # The guard does not know how this release allocates. Only card 0 has room for the test.
        node.install_driver("999.1", cards=(24576, 1024))
        assert "needs 2Gi free on a shared card" in message("SelfTestFailed", [])
        node.kubectl("annotate", "tranche.dev/cards=none")
        message("NoCardsChosen", [0, 1])
        assert failures() == before

        began = time.monotonic()
        node.kubectl("annotate", "tranche.dev/cards=0")
        until(lambda: "a process took" in message("SelfTestFailed", []))
        time.sleep(12)
        assert 1 <= failures() - before <= 1 + (time.monotonic() - began) // 30
    finally:
        node.kubectl("annotate", "tranche.dev/cards-")
        node.install_driver("580.178.04")
    assert node.shows()["driverVersion"] == "580.178.04"
