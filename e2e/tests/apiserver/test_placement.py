"""Which card a pod gets, and what happens when there is none."""

import time

import pytest

from harness.cluster import booked, labelled, ours, placement, pod, pools, quota, wrapped
from harness.kubelets import SLOW_TO_EXIT
from support import MIB, until


def card_of(team, name):
    return placement(team.get("pod", name))["app"][0]


def test_a_pod_that_fits_no_one_card_waits_and_is_then_placed(team):
    team.apply(pod("a", "14Gi", node="node1"), pod("b", "14Gi", node="node1"))
    assert team.placed("a") == team.placed("b") == 14336
    team.apply(pod("big", "16Gi", node="node1"))
    team.event("big", "needs 16Gi of GPU memory, but the most free on one card is 10Gi (of 24Gi")
    # Past the time after which memory may be reserved for it.
    time.sleep(12)
    big = team.get("pod", "big")
    assert big["status"]["phase"] == "Pending" and "nodeName" not in big["spec"]
    team.kubectl("delete", "pod", "a")
    assert team.placed("big", seconds=15) == 16384


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_replicas_take_different_cards_and_never_wait_for_that(team, kind):
    workload = wrapped(kind, pod("api", "2Gi"))
    for replicas, cards in ((3, 3), (7, 3)):
        workload["spec"]["replicas"] = replicas
        team.apply(workload)
        until(lambda: len(team.staying()) == replicas)  # noqa: B023
        assert len(booked(team.pods().values())) == cards


def test_a_pod_that_is_restarted_to_make_room_goes_to_another_card(team):
    team.apply(pod("fixed", "52Gi"))
    team.placed("fixed")
    team.kubectl("cordon", "node1")
    small = wrapped("Deployment", pod("small", "10Gi", terminationGracePeriodSeconds=3))
    small["spec"]["template"]["metadata"]["labels"] = {"app": "small", SLOW_TO_EXIT: "yes"}
    team.apply(small)
    (name,) = until(lambda: team.staying() - {"fixed"})
    team.kubectl("uncordon", "node1")
    team.apply(pod("large", "26Gi"))
    team.event("large", "the most free on one card is 24Gi")
    team.kubectl("delete", "pod", name, "--wait=false")
    (name,) = until(lambda: team.staying() - {"fixed", "large"})
    assert team.placed("large") and card_of(team, name) != card_of(team, "large")


def test_a_parallel_job_behind_a_quota_leaves_no_room_idle(plane, team):
    """The pods are made within a second or two, and wait until memory may be reserved for them."""
    job = wrapped("Job", pod("work", "10Gi"))
    job["spec"] |= {"parallelism": 24, "completions": 24}
    team.apply(quota("q", "40Gi"), job)
    team.quota_shows("q", booked="40Gi", waitingPods=20)
    time.sleep(10)

    def running():
        return list(team.pods("--field-selector", "status.phase=Running").values())

    for left in range(24, 0, -2):
        # The time is the product's promise, and is several times what it takes.
        until(lambda: len(running()) == min(left, 4), 15, pause=0.1)  # noqa: B023
        for each in running()[:2]:
            plane.kubelets.set_phase(each, "Succeeded")
    until(lambda: team.get("job", "work")["status"].get("succeeded") == 24)


def test_a_preference_and_a_node_name_are_followed(team):
    term = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["node2"]}
    liked = [{"weight": 100, "preference": {"matchExpressions": [term]}}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": liked}}
    team.apply(pod("likes", "1Gi", affinity=affinity), pod("names", "25%", nodeName="node2"))
    assert (team.placed("likes"), team.placed("names")) == (1024, 20480)
    assert team.get("pod", "likes")["spec"]["nodeName"] == "node2"


@pytest.mark.parametrize(
    ("policy", "liked", "expected"),
    [
        # JupyterHub gives every pod such a preference, whether or not any node meets it.
        ("pack", ["none"], "b"),
        ("spread", ["none"], "node2"),
        # The policy's first choice is not among these.
        ("pack", ["a", "node1", "node2"], "a"),
        ("spread", ["a", "b", "node1"], "node1"),
    ],
)
def test_the_policy_chooses_among_the_nodes_that_a_pod_likes_equally(
    plane, team, policy, liked, expected
):
    term = {"key": "kubernetes.io/hostname", "operator": "In", "values": liked}
    preferred = [{"weight": 1, "preference": {"matchExpressions": [term]}}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    plane.add_node("a", [16])
    plane.add_node("b", [8])
    team.apply(pod("first", "1Gi", node="b"))
    team.placed("first")
    for name in ("p0", "p1", "p2", "p3"):
        team.apply(pod(name, "1Gi", annotations=ours(policy=policy), affinity=affinity))
        team.placed(name)
        assert team.get("pod", name)["spec"]["nodeName"] == expected


def test_annotations_choose_the_cards(plane, team):
    def cards(name):
        return [grant["uuid"] for grant in pools(team.get("pod", name))[0]["cards"]]

    small, large = (
        [card["uuid"] for card in node["status"]["cards"]] for node in team.get("gpunodes")["items"]
    )
    for name, annotations, expected in [
        ("model", ours(gpu_model="80gb"), large),
        ("uuid", ours(gpu_uuids=small[1].upper()), small[1:]),
        ("packed", {}, small[1:]),
        ("spread", ours(policy="spread"), large),
        ("both", ours(gpus="2"), small[::-1]),
    ]:
        team.apply(pod(name, "2Gi", annotations=annotations))
        assert team.placed(name) == 2048 and cards(name) == expected

    ranks = [pod(f"rank{i}", "1Gi", annotations=ours(apart="job")) for i in range(4)]
    assert 'has no label "job"' in team.refusal(ranks[0])
    team.apply(*(labelled(rank, job="x") for rank in ranks))
    team.event("rank3", "must be apart from")
    assert sorted(cards(f"rank{i}")[0] for i in range(3)) == sorted(small + large)

    warned = team.apply(pod("p", "1Gi", annotations=ours(gpu_model="T4", gpus="3")), dry_run=True)
    assert "no node has more than 2" in warned.stderr and "Simulated 80GB" in warned.stderr
    with plane.settings("pods.policy=spread"):
        team.apply(pod("default", "1Gi"))
        assert team.placed("default") and cards("default") == large


def test_rounding_never_grants_more_than_the_card(team):
    """The slices of all 24 pods fit the node, but their shares do not fit its card."""
    team.apply(*(pod(f"p{i}", "3500Mi", node="node2") for i in range(24)))
    team.event("p23", "needs 3500Mi of GPU memory, but the most free on one card is 1420Mi")
    assert list(booked(team.pods().values()).values()) == [23 * 3500 * MIB]


def test_pods_that_fit_together_bind_at_once_beside_one_that_cannot(team):
    """A pod whose bind keeps failing does not delay or fail the others on its node."""
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": team.name}}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    spec = {
        "matchConstraints": {"resourceRules": [{**rule, "resources": ["pods/binding"]}]},
        "validations": [{"expression": "request.name != 'stuck'", "message": "not this one"}],
    }
    used = {"policyName": team.name, "validationActions": ["Deny"]}
    team.apply(
        {**kind, "kind": "ValidatingAdmissionPolicy", "spec": spec},
        {**kind, "kind": "ValidatingAdmissionPolicyBinding", "spec": used},
    )
    try:
        time.sleep(3)
        team.apply(*(pod(name, "10Gi", node="node2") for name in ["stuck", *"abcde"]))
        team.event("stuck", "not this one")
        assert {team.placed(name) for name in "abcde"} == {10240}
        failed = team.get("events", "--field-selector=reason=FailedScheduling")["items"]
        assert {event["involvedObject"]["name"] for event in failed} == {"stuck"}
    finally:
        team.kubectl(
            "delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", team.name
        )


def test_a_fraction_can_be_read_in_the_event_of_a_pod_that_waits(team):
    team.apply(pod("wide", "25%", annotations={"tranche.dev/gpus": "16"}))
    assert "%!" not in team.event("wide", "needs 25 percent of GPU memory")
