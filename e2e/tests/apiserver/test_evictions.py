"""Borrowing, reclaiming, preemption, and memory that is reserved for a waiting pod."""

import time

from harness.cluster import container, labelled, pod, priority_class, quota, wrapped
from harness.kubelets import SLOW_TO_EXIT
from support import until


def run(team, *pods):
    """One by one, so that each lands where packing puts it."""
    for each in pods:
        team.apply(each)
        team.placed(each["metadata"]["name"])


def test_an_idle_guarantee_is_borrowed_and_then_reclaimed(team, rival):
    team.apply(quota("q", guaranteed="40Gi"))
    slow = pod("borrower", "20Gi", node="node2", terminationGracePeriodSeconds=8)
    borrower = wrapped("Deployment", slow)
    borrower["spec"]["template"]["metadata"]["labels"] = {"app": "borrower", SLOW_TO_EXIT: "yes"}
    borrower["spec"]["replicas"] = 4
    rival.apply(quota("q", guaranteed="40Gi"), borrower)
    rival.quota_shows("q", booked="80Gi", borrowed="40Gi")
    before = rival.staying()

    team.apply(pod("owner", "30Gi", node="node2"))
    team.event("owner", "reserved for it on node node2 while other pods leave")
    # It has a higher priority, and would fit as soon as the first of them has gone.
    rival.apply({**priority_class("polite", 9), "preemptionPolicy": "Never"})
    rival.apply(pod("cuts-in", "15Gi", node="node2", priorityClassName="polite"))
    assert team.placed("owner") == 30 * 1024
    reclaimed = rival.get("events", "--field-selector=reason=GpuMemoryReclaimed")["items"]
    assert len(reclaimed) == 2
    assert {event["involvedObject"]["name"] for event in reclaimed} < before

    rival.kubectl("delete", "pod", "cuts-in")
    rival.quota_shows("q", booked="40Gi", borrowed="0")
    team.apply(pod("beyond", "11Gi", node="node2"))
    team.event("beyond", "the most free on one card is")
    assert len(rival.staying()) == 2


def test_a_disruption_budget_that_spares_one_victim_spares_them_all(team, rival):
    def budget(least):
        spec = {"minAvailable": least, "selector": {"matchLabels": {"safe": "yes"}}}
        kind = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
        rival.apply({**kind, "metadata": {"name": "b"}, "spec": spec})

    run(rival, *(labelled(pod(name, "40Gi"), safe="yes") for name in "ab"))
    budget(1)
    until(lambda: rival.get("pdb", "b")["status"]["disruptionsAllowed"] == 1)
    team.apply(quota("q", guaranteed="60Gi"), pod("owner", "60Gi"))
    team.event("owner", "the most free on one card is 24Gi")
    time.sleep(2)
    assert rival.staying() == {"a", "b"}
    budget(0)
    assert team.placed("owner") == 61440


def test_a_small_guarantee_does_not_shield_a_large_pod(team, rival):
    rival.apply(quota("q", guaranteed="1Gi"))
    run(rival, pod("large", "80Gi"))
    team.apply(quota("q", guaranteed="40Gi"))
    team.quota_shows("q", guaranteed="40Gi")
    run(team, pod("owner", "40Gi"))
    rival.event("large", "borrowed")
    assert not rival.staying()


def test_priority_frees_one_card_and_only_for_a_pod_that_can_then_run(team):
    here = {"node": "node1"}
    team.apply(priority_class("urgent", 9), priority_class("middling", 5))
    run(team, pod("kept", "14Gi", priorityClassName="middling", **here), pod("low", "14Gi", **here))
    urgent = {"priorityClassName": "urgent", **here}
    tainted = {**urgent, "node": "nowhere"}
    team.apply(pod("huge", "25Gi", **urgent), pod("homeless", "16Gi", **tainted))
    team.event("huge", "the most free on one card is 10Gi")
    team.event("homeless", "didn't match")
    assert team.staying() == {"kept", "low"}
    run(team, pod("fits", "16Gi", **urgent))
    assert team.staying() == {"kept", "fits"}
    team.event("low", "a pod of higher priority needs its GPU memory")


def test_preemption_for_other_resources_frees_a_card_too_or_does_not_happen(team):
    def hungry(name, share, **spec):
        app = container(resources={"requests": {"cpu": f"{cores * 600}m"}})
        return pod(name, share, node="node2", containers=[app], **spec)

    cores = int(team.get("node", "node2")["status"]["allocatable"]["cpu"])
    urgent = {"priorityClassName": "urgent"}
    team.apply(priority_class("urgent", 9))
    run(team, pod("equal", "50Gi", **urgent), pod("low", "25Gi"), hungry("cpu", "1Gi"))
    team.apply(hungry("hopeless", "31Gi", **urgent))
    team.event("hopeless", "Insufficient cpu")
    assert team.staying() == {"equal", "low", "cpu"}
    team.kubectl("delete", "pod", "hopeless")
    run(team, hungry("fits", "30Gi", **urgent))
    assert team.staying() == {"equal", "fits"}


def test_a_large_pod_is_not_starved_by_small_ones(team):
    """Each small pod has a successor waiting, and they never end together."""
    small = [pod(f"s{i}", "20Gi", node="node2") for i in range(40)]
    run(team, *small[:4])
    team.apply(pod("large", "70Gi"))
    team.event("large", "the most free on one card")
    for each in small[4:]:
        team.apply(each)
        if "large" in (staying := team.staying()):
            break
        oldest = sorted(staying, key=lambda name: int(name[1:]))[:1]
        team.kubectl("delete", "pod", *oldest, check=False)
    assert "large" in team.staying()
