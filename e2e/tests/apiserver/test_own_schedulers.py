"""`pods.keepSchedulers`, with a stock kube-scheduler beside Tranche's."""

import json

import pytest

from harness.cluster import SIZE, booked, cluster, pod, pools, quota
from harness.plane import add_slots
from support import GIB, until

RESERVED = "tranche.dev/GpuMemoryReserved"
OWN = "tranche.dev/own-scheduler"
CLAIMED = "tranche.dev/claimed-slices"
PREFERS_NODE1 = {
    "nodeAffinity": {
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {
                "weight": 100,
                "preference": {
                    "matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node1"]}]
                },
            }
        ]
    }
}


@pytest.fixture(scope="module")
def keeping(control_plane):
    control_plane.reset_replicas()
    with control_plane.settings("delivery=dra", "pods.keepSchedulers={stock,by-hand}"):
        yield
    control_plane.call("DELETE", "/apis/resource.k8s.io/v1/resourceslices")
    until(lambda: not any(CLAIMED in each["status"]["capacity"] for each in nodes(control_plane)))


@pytest.fixture(autouse=True)
def stock(keeping, plane):
    plane.call("DELETE", "/apis/resource.k8s.io/v1/resourceslices")
    for node in ("node1", "node2"):
        add_slots(plane, node)
    plane.start_stock_scheduler("stock")
    yield
    plane.stop("stock")


def nodes(plane):
    return plane.read("/api/v1/nodes")["items"]


def kept(name, share, **spec):
    return pod(name, share, schedulerName="stock", **spec)


def with_cards(team):
    return {name: each for name, each in team.pods().items() if pools(each)}


def reason(team, name):
    return (team.condition(name, RESERVED) or {}).get("message", "")


def test_a_pod_is_steered_off_a_node_that_has_enough_slices_but_no_card_with_room(plane, team):
    team.apply(*(pod(name, "14Gi", node="node1") for name in "ab"))
    until(lambda: len(with_cards(team)) == 2)
    team.apply(manifest := kept("p", "16Gi", affinity=PREFERS_NODE1))
    placed = until(lambda: with_cards(team).get("p"), 30)
    assert (placed["spec"]["schedulerName"], placed["spec"]["nodeName"]) == ("stock", "node2")
    team.event("p", "the most free on one card is 10Gi")
    # The kubelet checks the affinity of a bound pod, so no label may be left.
    until(
        lambda: "no-room" not in json.dumps([each["metadata"]["labels"] for each in nodes(plane)])
    )

    team.apply(manifest)
    team.resize("p", "20Gi")
    until(lambda: booked([team.get("pod", "p")]).total() == 20 * GIB)
    assert "cannot be changed" in team.kubectl("label", "pod", "p", f"{OWN}-", check=False).stderr


def test_a_pod_that_waits_says_why_and_starts_when_there_is_room(team):
    team.apply(quota("q", "10Gi"))
    team.quota_shows("q", booked="0")
    team.apply(kept("first", "8Gi"))
    team.quota_shows("q", booked="8Gi")
    team.apply(kept("second", "8Gi"), kept("huge", "90Gi"))
    until(lambda: reason(team, "second").startswith("QuotaExceeded: the pod needs 8Gi"))
    until(lambda: reason(team, "huge").startswith("CardsTooSmall"))
    assert (
        'quota "q" has only 2Gi left' in cluster("tranche", "why", "-n", team.name, "second").stdout
    )
    team.kubectl("delete", "pod", "first")
    until(lambda: "second" in with_cards(team), 30)


@pytest.mark.slow
def test_two_schedulers_that_race_through_a_change_of_leader_overbook_nothing(plane, team):
    # The cards hold 2 + 2 + 8 of them, and the quota only 11.
    team.apply(quota("q", "110Gi"))
    team.quota_shows("q", booked="0")
    pairs = [(pod(f"ours{n}", "10Gi"), kept(f"theirs{n}", "10Gi")) for n in range(12)]
    team.apply(*(each for pair in pairs for each in pair))
    for turn in range(3):
        until(lambda: len(with_cards(team)) >= 11, 60)
        placed = with_cards(team)
        per_card = sorted(booked(placed.values()).values())
        assert len(placed) == 11 and per_card[1] <= 24 * GIB and per_card[2] <= 80 * GIB
        # While no replica answers, as in the restart below, binds go through unchecked.
        if turn < 2:
            assert team.pods("--field-selector", "spec.nodeName!=").keys() == placed.keys()
        team.kubectl("delete", "pod", *sorted(placed)[:4])
        if turn == 1:
            plane.restart_operator()
    team.kubectl("delete", "pod", "--ignore-not-found", *(f"ours{n}" for n in range(12)))
    until(lambda: len(with_cards(team)) == min(11, len(team.pods())), 60)


def test_a_pod_that_is_bound_unchecked_gets_a_card_only_when_its_node_has_room(plane, team):
    team.apply(pod("big", "70Gi"), pod("p", "20Gi", schedulerName="by-hand"))
    team.placed("big")
    path = f"/api/v1/namespaces/{team.name}/pods/p/binding"
    metadata = {"name": "p", "annotations": {SIZE: "20Gi"}}
    plane.stop("operator0")
    plane.call("POST", path, {"metadata": metadata, "target": {"name": "node2"}})
    plane.start_operator(0)
    until(lambda: reason(team, "p").startswith("InsufficientGpuMemory"))
    assert with_cards(team).keys() == {"big"}
    team.kubectl("delete", "pod", "big")
    until(lambda: "p" in with_cards(team))


def test_a_copy_of_a_pod_keeps_nothing_of_the_original(team):
    team.apply(kept("p", "1Gi"))
    original = until(lambda: with_cards(team).get("p"))
    del original["spec"]["nodeName"]
    for name, scheduler in {"theirs": "stock", "ours": "default-scheduler"}.items():
        metadata = {key: original["metadata"][key] for key in ("labels", "annotations")}
        spec = {**original["spec"], "schedulerName": scheduler}
        team.apply({**pod(name), "metadata": {**metadata, "name": name}, "spec": spec})
        copy = until(lambda name=name: with_cards(team).get(name))
        assert original["metadata"]["labels"][OWN] not in json.dumps(
            [copy["spec"], copy["metadata"]["labels"]]
        )


def test_why_promises_no_eviction_for_a_pod_that_keeps_its_scheduler(team):
    team.apply(kept("first", "60Gi"))
    until(lambda: "first" in with_cards(team), 30)
    team.apply(kept("second", "60Gi"))
    assert "could evict" not in team.why("second", "because it keeps its own scheduler")
