"""`tranche why`."""

import re
import shlex

import pytest

from harness.cluster import Namespace, labelled, ours, pod, quota, wrapped
from support import until


def follow(team, said):
    """Runs the first kubectl command that `why` has advised."""
    team.kubectl(*shlex.split(re.search(r"kubectl (.*)", said)[1]))


def test_why_a_pod_waits(team):
    team.apply(quota("team", "100Gi"), pod("big", "70Gi"))
    team.placed("big")
    cases = {
        "card": (pod("card", "25Gi"), "most free on one card is 24Gi", "gpu-memory: 24Gi, or less"),
        "quota": (
            pod("quota", "20Gi", annotations=ours(gpus="2")),
            'quota "team" has only 30Gi left',
            "kubectl edit gpumemoryquota team",
        ),
        "model": (
            pod("model", "1Gi", annotations=ours(gpu_model="T4")),
            "no available card matches",
            "Change tranche.dev/gpu-model",
        ),
        "node": (
            pod("node", "1Gi", node="nowhere"),
            "node affinity/selector",
            "GPU memory is not the cause",
        ),
        "gate": (
            pod("gate", "1Gi", schedulingGates=[{"name": "a.b/c"}]),
            "gate a.b/c",
            "must remove it",
        ),
        "plain": (pod("plain"), "has no share", "tranche.dev/gpu-memory: 4Gi"),
    }
    team.apply(*(each for each, *_ in cases.values()))
    for name, (_, cause, fix) in cases.items():
        assert fix in team.why(name, cause)
    for spelling in (["pod/card"], ["pod", "Card "], [f"{team.name}/card"]):
        assert team.tranche("why", *spelling).stdout.startswith(
            "Pod card is Pending.\n  Reason: the pod needs 25Gi"
        )
    assert "did you mean card?" in team.tranche("why", "crad", check=False).stderr
    assert "is not a Kubernetes name" in team.tranche("why", "a,b=\x1b", check=False).stderr


def test_a_pod_larger_than_any_card_is_not_told_to_wait(team):
    team.apply(pod("huge", "100Gi"))
    said = team.why("huge", "no card is that large")
    assert "80Gi, or less" in said and "automatically" not in said


def test_figures_follow_the_cards_and_a_cordoned_node_is_named(team):
    team.apply(pod("first", "50Gi"), pod("second", "2Gi", node="node2"))
    assert team.placed("first") and team.placed("second")
    team.apply(pod("large", "64Gi"))
    assert "or less" not in team.why("large", "most free on one card is 28Gi")
    team.kubectl("delete", "pod", "second")
    assert "most free on one card is 30Gi" in team.tranche("why", "large").stdout

    team.kubectl("cordon", "node2")
    team.kubectl("delete", "pod", "first")
    follow(team, team.why("large", "node2 has room for the pod, but is cordoned"))
    assert team.placed("large")


def test_the_pod_whose_moving_would_make_room_is_named(team):
    team.kubectl("cordon", "node1")
    team.apply(pod("small", "20Gi"))
    team.placed("small")
    team.kubectl("uncordon", "node1")
    team.apply(pod("large", "64Gi"))
    team.why("large", "Restarting pod small would make room on node node2")


@pytest.mark.parametrize("blocker", ["quota", "card", "apart"])
def test_the_fix_for_a_rolling_update_that_waits_for_itself_works(team, blocker):
    if blocker == "quota":
        team.apply(quota("q", "6Gi"))
    annotations = ours(apart="app") if blocker == "apart" else {}
    size = "50Gi" if blocker == "card" else "4Gi"
    team.apply(wrapped("Deployment", pod("api", size, node="node2", annotations=annotations)))
    team.why("deploy/api", "has no GPU memory problem")
    team.kubectl("rollout", "restart", "deploy/api")
    said = team.why("deploy/api", "maxSurge: 0")
    assert "automatically" not in said
    follow(team, said)
    team.kubectl("rollout", "status", "deploy/api", "--timeout=60s")


def test_a_disruption_budget_that_blocks_a_guarantee_is_named(team, rival):
    budget = ["poddisruptionbudget", "keep", "--selector=app=kept", "--min-available=1"]
    rival.kubectl("create", *budget)
    rival.apply(labelled(pod("borrower", "80Gi"), app="kept"))
    rival.placed("borrower")
    team.apply(quota("q", guaranteed="40Gi"), pod("owner", "40Gi"))
    assert "or a guarantee" not in team.why("owner", f"PodDisruptionBudget {rival.name}/keep")

    rival.kubectl("delete", "poddisruptionbudget", "keep")
    until(lambda: not rival.pods())
    said = rival.why("borrower", "Pod borrower was evicted.\n  Event: ")
    assert "`guaranteed` amount is borrowed" in said


def test_a_workload_whose_pods_are_refused(team):
    team.apply(quota("q", perPod={"max": "2Gi"}))
    until(lambda: team.apply(pod("p", "4Gi"), dry_run=True, check=False).returncode)
    kinds = {"Deployment": "deploy", "StatefulSet": "sts", "Job": "job"}
    team.apply(*(wrapped(kind, pod("x", "4Gi")) for kind in kinds))
    for kind, short in kinds.items():
        said = team.why(f"{short}/x", f"{kind} x cannot create pods.")
        assert "at most 2Gi" in said
    assert "did you mean deployment/x" in team.tranche("why", "x", check=False).stderr
    assert "there is no job/y" in team.tranche("why", "job/y", check=False).stderr


def test_a_namespace_may_be_named_like_a_kind(team):
    jobs = Namespace("jobs").create()
    try:
        jobs.apply(pod("p"))
        assert team.tranche("why", "jobs/p").stdout.startswith("Pod p has no share")
    finally:
        jobs.delete()
