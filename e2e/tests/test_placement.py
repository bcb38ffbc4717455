"""Which card a pod gets, and what happens when there is none."""

import random
import time
from collections import Counter

from support import GIB, MIB, until
from support.cluster import IMAGE, cluster, container, placement, pod, quota


def starts_soon(team, name, make_room):
    """The time is the product's promise, and is several times what it takes."""
    make_room()
    began = time.monotonic()
    team.held(name)
    assert time.monotonic() - began < 15


def test_a_pod_that_fits_no_one_card_waits_and_then_starts(team):
    team.apply(pod("a", "14Gi", node="node1"), pod("b", "14Gi", node="node1"))
    assert team.held("a") == team.held("b") == (1, 14336)
    team.apply(pod("big", "16Gi", hold="15Gi", node="node1"))
    team.event("big", "needs 16Gi of GPU memory and the most free on one card is 10Gi (of 24Gi")
    time.sleep(12)
    big = team.get("pod", "big")
    assert big["status"]["phase"] == "Pending" and "nodeName" not in big["spec"]
    starts_soon(team, "big", lambda: team.kubectl("delete", "pod", "a"))
    assert team.held("big") == (15360, 16384)


def test_a_pod_over_quota_waits_and_starts_when_the_quota_rises(team):
    team.apply(quota("tight", "6Gi"), quota("loose", "50%"), pod("first", "4Gi"))
    team.held("first")
    team.apply(pod("second", "4Gi"))
    team.event("second", "needs 4Gi of GPU memory and quota tight has 2Gi left (4Gi of 6Gi booked)")

    def table():
        return [line.split()[:5] for line in team.kubectl("get", "gmq").stdout.splitlines()]

    header = ["NAME", "LIMIT", "BOOKED", "WAITING", "STATE"]
    rest = ["4Gi", "1", "WithinLimit"]
    until(lambda: table() == [header, ["loose", "64Gi", *rest], ["tight", "6Gi", *rest]])
    starts_soon(team, "second", lambda: team.apply(quota("tight", "8Gi")))

    team.apply(quota("tight", "1Gi"))
    until(lambda: table()[2] == ["tight", "1Gi", "8Gi", "0", "OverLimit"])
    assert team.phase("first") == team.phase("second") == "Running"


def test_a_finished_pod_gives_its_share_back(team):
    job = container(command=["sleep", "3"])
    team.apply(pod("job", "80Gi", containers=[job], restartPolicy="Never"), pod("next", "80Gi"))
    assert team.held("next") == (1, 81920) and team.phase("job") == "Succeeded"


def test_four_quarters_fit_one_card(team):
    names = [f"q{i}" for i in range(4)]
    team.apply(*(pod(name, "25%", hold="20000Mi", node="node2") for name in names))
    assert {team.held(name) for name in names} == {(20000, 20480)}
    team.apply(pod("fifth", "256Mi", node="node2"))
    team.event("fifth", "the most free on one card is 0")


def test_a_preference_and_a_node_name_are_followed(team):
    term = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["node2"]}
    liked = [{"weight": 100, "preference": {"matchExpressions": [term]}}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": liked}}
    team.apply(pod("likes", "1Gi", affinity=affinity), pod("names", "25%", nodeName="node2"))
    assert (team.held("likes"), team.held("names")) == ((1, 1024), (1, 20480))
    assert team.get("pod", "likes")["spec"]["nodeName"] == "node2"


def test_tainted_gpu_nodes_are_tolerated(team):
    cluster("kubectl", "taint", "node", "node2", "nvidia.com/gpu=present:NoSchedule")
    try:
        team.apply(pod("p", "40Gi"))
        assert team.held("p") == (1, 40960)
    finally:
        cluster("kubectl", "taint", "node", "node2", "nvidia.com/gpu-")


def test_preemption_for_other_resources_happens_only_where_a_card_has_room(team):
    def hungry(name, share, **spec):
        app = container(resources={"requests": {"cpu": f"{cores * 600}m"}})
        return pod(name, share, node="node2", containers=[app], **spec)

    cores = int(team.get("node", "node2")["status"]["allocatable"]["cpu"])
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 9}
    team.apply({**urgent, "metadata": {"name": "urgent"}}, pod("big", "70Gi"), hungry("v", "1Gi"))
    team.held("big"), team.held("v")
    team.apply(hungry("hopeless", "20Gi", priorityClassName="urgent"))
    team.event("hopeless", "Insufficient cpu")
    assert "deletionTimestamp" not in team.get("pod", "v")["metadata"]
    team.kubectl("delete", "pod", "hopeless")
    team.apply(hungry("fits", "10Gi", priorityClassName="urgent"))
    assert team.held("fits") == (1, 10240) and "v" not in team.pods()


REPORT = "ls /dev | grep '^nvidia[0-9]'; cat /.tranche/pool/limit"


def mixed_pod(name, chance):
    """Many pods have the same size, and many the same slices for different sizes."""
    sizes = [chance.choice([1024, 1100, 1200, 2048, 3000, 4096, 6144]) for _ in range(3)]
    init = {"name": "init", "image": IMAGE, "command": ["sh", "-c", REPORT]}
    app = container(command=["sh", "-c", f"{REPORT}; exec gpu-hold 90%"])
    own = "gpu-memory.tranche.dev/"
    annotations, spec = chance.choice(
        [
            ({}, {}),
            ({}, {"initContainers": [{**init, "command": ["true"]}]}),
            ({"tranche.dev/containers": "init,app"}, {"initContainers": [init]}),
            ({f"{own}init": f"{sizes[1]}Mi"}, {"initContainers": [init]}),
            (
                {f"{own}side": f"{sizes[2]}Mi"},
                {"initContainers": [{**app, "name": "side", "restartPolicy": "Always"}]},
            ),
        ]
    )
    return pod(name, f"{sizes[0]}Mi", annotations=annotations, containers=[app], **spec)


def test_forty_pods_at_once_each_get_their_own_and_overbook_nothing(team):
    chance, limit = random.Random(40), 100 * GIB
    team.apply(quota("team", "100Gi"), *(mixed_pod(f"p{i}", chance) for i in range(40)))
    cards = {
        card["uuid"]: (node["metadata"]["name"], f"nvidia{minor}", card["capacityBytes"])
        for node in team.get("gpunodes")["items"]
        for minor, card in enumerate(node["status"]["cards"])
    }

    def placed():
        """The pods that have a card, once the books have been checked from outside."""
        pods, booked = team.pods(), Counter()
        for each in pods.values():
            assert each["status"]["phase"] != "Failed", each["status"]
            pools, running = placement(each), Counter()
            for name, (card, size) in pools.items():
                running[card] += size if name != "init" else 0
            booked += running | Counter(dict([pools["init"]] if "init" in pools else []))
        assert all(size <= cards[card][2] for card, size in booked.items())
        assert sum(booked.values()) <= limit
        return {name: each for name, each in pods.items() if placement(each)}

    def check(name, each):
        asked = each["metadata"]["annotations"]
        for member, (card, size) in placement(each).items():
            share = asked.get(f"gpu-memory.tranche.dev/{member}", asked["tranche.dev/gpu-memory"])
            assert share == f"{size // MIB}Mi" and cards[card][0] == each["spec"]["nodeName"]
            if member != "init":
                assert team.held(name, member, seconds=240)[1] == size // MIB
            until(lambda: "end" in team.logs(name, member), 240)  # noqa: B023
            expected = [cards[card][1], "tranche-limit 1", f"{card} {size}", "end"]
            assert team.logs(name, member).splitlines()[:4] == expected

    # The pods ask for more than the quota, so the last ones run only after the first have gone.
    seen, waves = set(), 0
    while len(seen) < 40:
        while fresh := {name: each for name, each in placed().items() if name not in seen}:
            for name, each in fresh.items():
                check(name, each)
            seen |= fresh.keys()
        waves += 1
        team.kubectl("delete", "pods", "--ignore-not-found", *sorted(seen), check=False)
        if len(seen) < 40:
            until(placed)
    assert waves > 1
