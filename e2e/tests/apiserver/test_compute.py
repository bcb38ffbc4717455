"""Admitting, placing and changing pods that ask for a part of their cards' time."""

import json

from harness.cluster import cluster, container, pod, quota, wrapped
from support import until

WEIGHT, LIMIT, CLASS = (f"tranche.dev/compute-{key}" for key in ("weight", "limit", "class"))


def given(team, name):
    annotations = team.get("pod", name)["metadata"]["annotations"]
    return json.loads(annotations.get("tranche.dev/placement", "{}")).get("compute")


def test_the_weight_and_the_limit_of_a_running_pod_can_change_but_not_its_class(team):
    team.apply(pod("p", "4Gi", annotations={WEIGHT: "30", LIMIT: "0.5", CLASS: "latency"}))
    team.apply(pod("plain", "4Gi"))
    until(lambda: given(team, "p") == {"weight": 30, "limitPercent": 50, "latency": True})
    team.placed("plain")
    assert given(team, "plain") is None

    team.kubectl("annotate", "--overwrite", "pod", "p", f"{WEIGHT}=60", f"{LIMIT}-")
    team.kubectl("annotate", "pod", "plain", f"{LIMIT}=20%")
    until(lambda: given(team, "p") == {"weight": 60, "latency": True})
    until(lambda: given(team, "plain") == {"limitPercent": 20})
    for change, why in {f"{WEIGHT}=0": "from 1 to 100", f"{CLASS}-": "cannot be changed"}.items():
        assert (
            why in team.kubectl("annotate", "--overwrite", "pod", "p", change, check=False).stderr
        )
    rows = [line.split() for line in cluster("tranche", "top", "-n", team.name).stdout.splitlines()]
    assert [row[-3:] for row in rows if row[:1] in (["p"], ["plain"])] == [
        ["60", "-", "latency"],
        ["10", "20%", "-"],
    ]


def test_a_quota_bounds_the_weight_and_must_allow_the_class(team):
    server = pod("server", "4Gi", annotations={CLASS: "latency"})
    team.apply(quota("q", "50%"))
    team.quota_shows("q", booked="0")
    assert "have the quota given compute.allowLatency" in team.refusal(server)
    assert "allowLatency" in team.apply(wrapped("Deployment", server), dry_run=True).stderr
    team.apply(quota("q", "50%", compute={"maxWeight": "20", "allowLatency": True}))
    team.apply(server)
    team.placed("server")
    raised = team.kubectl("annotate", "pod", "server", f"{WEIGHT}=21", check=False)
    assert 'quota "q" allows at most 20' in raised.stderr
    assert "maxWeight" in team.refusal(quota("low", compute={"maxWeight": 5}))


def test_a_pod_waits_for_a_node_that_can_divide_time_and_is_told_why_none_can(plane, team):
    for node in ("node1", "node2"):
        plane.report(node, compute=None, computeProblem="the driver ignores time slices")
    team.apply(pod("p", "4Gi", annotations={WEIGHT: "30"}))
    team.event("p", "NoComputeNode")
    assert (
        "the driver ignores time slices" in cluster("tranche", "why", "-n", team.name, "p").stdout
    )
    plane.report("node2", compute=True, computeProblem=None)
    team.placed("p")


def test_hamis_cores_take_effect_and_can_be_applied_again(plane, team):
    def with_cores(cores):
        limits = {"nvidia.com/gpumem": 2048, "nvidia.com/gpucores": cores}
        return pod("p", containers=[container(resources={"limits": limits})])

    with plane.settings("peers.hami=true", "peers.compute=true"):
        for cores in (30, 50):
            assert team.apply(with_cores(cores)).stderr == ""
            until(lambda cores=cores: given(team, "p") == {"weight": cores})
