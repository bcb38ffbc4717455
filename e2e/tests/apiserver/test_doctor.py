"""`tranche doctor`. The operator and the agents have no pods here, which it always finds fault with."""

import re

from harness.cluster import OURS, pod
from support import GIB, until


def failures(team):
    said = team.tranche("doctor", "--no-pod", check=False).stdout
    found = re.findall(r"^FAIL +(\w+) +(.*)", said, re.MULTILINE)
    return [f"{part}: {what}" for part, what in found if part not in ("operator", "agents")]


def test_a_node_that_is_not_ready_fails(plane, team):
    assert failures(team) == []
    lost = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
    plane.call("PATCH", "/api/v1/nodes/node2/status", lost)
    assert failures(team) == ["node: node2: the node is NotReady"]
    team.kubectl("cordon", "node1")
    assert "card: no card is available, so no pod with a share can start" in failures(team)


def test_a_report_that_cannot_be_read_hides_no_other(plane, team):
    who = {"namespace": "a", "name": "b", "uid": "c"}
    card = plane.read(f"{OURS}/gpunodes/node2")["status"]["cards"][0]["uuid"]
    holder = {**who, "uuid": card, "usedBytes": GIB, "onBookedMemory": True}
    plane.report("node2", podsWithoutShare=[holder])
    plane.report("node1", pods=[{**who, "revision": 1 << 32, "grants": []}])
    holds, unreadable = failures(team)
    assert holds.startswith(f"card: node2: pod a/b has no share, but uses 1Gi of card {card}")
    assert unreadable.startswith("node: node1: its GpuNode cannot be read")
    assert "node2" in team.tranche("top").stdout


def test_it_fails_while_nothing_is_placed(plane, team):
    team.apply(pod("p", "1Gi", schedulingGates=[{"name": "a.b/c"}]))
    plane.stop("operator0")
    plane.call("PATCH", f"{team.path}/pods/p", {"spec": {"schedulingGates": None}})
    expected = f"pods: {team.name}/p: the scheduler failed"
    until(lambda: any(failure.startswith(expected) for failure in failures(team)))
    assert "tranche doctor" in team.why("p", "the scheduler failed")


def test_each_deleted_object_is_named(plane, kubernetes):
    gone = {
        "CustomResourceDefinition": ["gpunodes.tranche.dev", "gpumemoryquotas.tranche.dev"],
        "Secret": ["tranche"],
        "ConfigMap": ["tranche-scheduler"],
    }
    # It would put the Secret back.
    plane.stop("operator0")
    try:
        for kind, names in gone.items():
            kubernetes.kubectl("delete", kind, *names)
        found = {failure for failure in failures(kubernetes) if not failure.startswith("webhook")}
        assert found == {
            f"release: the {kind} {name} is missing" for kind in gone for name in gone[kind]
        }
    finally:
        plane.helm_upgrade()
        kubernetes.kubectl("wait", "--for=condition=Established", "crd", "--all")
    plane.reset_nodes({"node1": [24, 24], "node2": [80]})
    plane.reset_replicas()
    assert failures(kubernetes) == []
