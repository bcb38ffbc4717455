"""What a pod that has been placed gets from its node."""

import random
import time
from collections import Counter

import pytest

from harness.cluster import (
    IMAGE,
    cluster,
    container,
    ours,
    placement,
    pod,
    quota,
    settings,
    settle,
)
from support import GIB, MIB, ROOT, until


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
    team.event("big", "needs 16Gi of GPU memory, but the most free on one card is 10Gi (of 24Gi")
    big = team.get("pod", "big")
    assert big["status"]["phase"] == "Pending" and "nodeName" not in big["spec"]
    starts_soon(team, "big", lambda: team.kubectl("delete", "pod", "a"))
    assert team.held("big") == (15360, 16384)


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


def test_a_pod_on_two_cards_has_both_devices_and_its_limits_in_the_order_of_its_placement(team):
    first, second = (card["uuid"] for card in team.get("gpunode", "node1")["status"]["cards"])
    team.apply(pod("before", "2Gi", annotations=ours(gpu_uuids=second)))
    team.placed("before")
    report = container(command=["sh", "-c", f"{REPORT}; exec gpu-hold 1Mi"])
    team.apply(pod("both", "2Gi", annotations=ours(gpus="2"), containers=[report]))
    assert team.held("both") == (1, 2048)
    limits = [f"{card} {2 * GIB}" for card in (second, first)]
    assert team.logs("both").splitlines()[:5] == ["nvidia0", "nvidia1", "tranche-limit 1", *limits]


@pytest.mark.slow
def test_a_pod_gets_its_own_limit_while_a_neighbour_restarts(team):
    brief = container(command=["sh", "-c", "timeout 1 gpu-hold 1Mi"])
    team.apply(*(pod(f"large{i}", "30480Mi", node="node2", containers=[brief]) for i in range(2)))

    def restarts():
        statuses = team.get("pod", "large0")["status"].get("containerStatuses", [{}])
        return statuses[0].get("restartCount", 0)

    for number in range(12):
        team.apply(pod(f"small{number}", f"{1024 + number}Mi", node="node2"))
        assert team.held(f"small{number}") == (1, 1024 + number)
        if restarts() >= 2:
            break
    until(restarts)
    assert team.held("large0") == team.held("large1") == (1, 30480)


def test_init_containers_count_as_their_largest_and_sidecars_beside_them(team):
    team.apply(quota("team", "16Gi"))
    step = {"image": IMAGE, "command": ["sh", "-c", "timeout 1 gpu-hold 9Gi; true"]}
    steps = [{"name": f"init{i}", **step} for i in range(3)]
    sizes = {f"gpu-memory.tranche.dev/init{i}": "10Gi" for i in range(3)}
    side = container("side", restartPolicy="Always")
    sizes["gpu-memory.tranche.dev/side"] = "2Gi"
    team.apply(pod("p", "4Gi", node="node1", annotations=sizes, initContainers=[side, *steps]))
    assert [team.held("p", f"init{i}") for i in range(3)] == [(9216, 10240)] * 3
    assert len({card for card, _ in placement(team.get("pod", "p")).values()}) == 1
    team.quota_shows("team", booked="12Gi")


@pytest.mark.slow
def test_eight_large_cards_are_advertised_whole(kubernetes, team):
    for node in ("node1", "node2"):
        cluster("on", node, "rm", "-rf", "/run/large")
        cluster("on", node, ROOT / "e2e/simulate-gpus", "/run/large", *["143360"] * 8)

    def slices():
        return team.get("node", "node1")["status"]["allocatable"]["tranche.dev/slices"]

    with settings(kubernetes, "node.driverRoot=/run/large"):
        settle(kubernetes)
        until(lambda: slices() == str(8 * 560))
        team.apply(pod("p", "100%", node="node1", annotations=ours(gpus="8")))
        assert team.held("p") == (1, 143360)
        uid = team.get("pod", "p")["metadata"]["uid"]
        team.kubectl("delete", "pod", "p")
        until(lambda: uid not in cluster("on", "node1", "ls", "/var/lib/tranche/pods").stdout)
    until(lambda: slices() == "192")

    def withheld():
        nodes = team.get("gpunodes")["items"]
        return [card["reason"] for node in nodes for card in node["status"].get("withheld", [])]

    # Cards that were taken out on purpose are missed until maintenance.
    until(lambda: withheld() == ["Lost"] * (6 + 7))
    cluster("kubectl", "annotate", "nodes", "--all", "tranche.dev/maintenance=true")
    until(lambda: team.kubectl("get", "gpunodes").stdout.count("Maintenance") == 2)
    cluster("kubectl", "annotate", "nodes", "--all", "tranche.dev/maintenance-")
    settle(kubernetes)
    assert withheld() == []
    until(lambda: slices() == "192")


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


@pytest.mark.slow
def test_forty_pods_at_once_each_get_their_own_and_overbook_nothing(team):
    chance, limit = random.Random(40), 100 * GIB
    team.apply(quota("team", "100Gi"), *(mixed_pod(f"p{i}", chance) for i in range(40)))
    cards = {
        card["uuid"]: (node["metadata"]["name"], f"nvidia{minor}", card["capacityBytes"])
        for node in team.get("gpunodes")["items"]
        for minor, card in enumerate(node["status"]["cards"])
    }

    def placed():
        """The pods that have a card, once their bookings have been checked against the cards."""
        pods, taken = team.pods(), Counter()
        for each in pods.values():
            assert each["status"]["phase"] != "Failed", each["status"]
            places, running = placement(each), Counter()
            for name, (card, size) in places.items():
                running[card] += size if name != "init" else 0
            taken += running | Counter(dict([places["init"]] if "init" in places else []))
        assert all(size <= cards[card][2] for card, size in taken.items())
        assert sum(taken.values()) <= limit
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
