"""`tranche why`, of what agents have seen, and the events that it draws on."""

import re

import pytest

from harness.cluster import container, pod, python_pod, unguarded_pod
from support import until

GREEDY = container(command=["sh", "-c", "gpu-hold 5Gi; gpu-hold 6Gi; exec gpu-hold 1Gi"])


def test_a_pod_that_hits_its_limit_gets_an_event_and_the_advice_works(team):
    pooled = "import time, tranche\ntry: tranche.empty(3 << 30)\nexcept tranche.OutOfMemoryError: time.sleep(999)"
    team.apply(
        pod("greedy", "4Gi", containers=[GREEDY]),
        pod("brief", "1Gi", "2Gi", restartPolicy="Never"),
        python_pod("pooled", pooled),
    )
    team.event("pooled", "has hit its GPU memory limit, now 2Gi")
    team.event("greedy", "has hit its GPU memory limit, now 4Gi")
    said = team.why("greedy", "has hit its limit 2 times")
    assert "limit is 4Gi" in said and "The last refused request was for 6Gi" in said
    assert "only after a restart" in said
    team.kubectl(*re.search(r"kubectl (annotate .*=7Gi)", said)[1].split())
    assert "use less" not in team.why("greedy", "that request would now fit")
    assert "held 5120" in team.run_in("greedy", "timeout", "1", "gpu-hold", "5Gi").stdout
    refusals = "--field-selector=reason=GpuMemoryRefused,involvedObject.name=greedy"
    assert len(team.get("events", refusals)["items"]) == 1

    team.event("brief", "a share of at least 2304Mi")
    team.kubectl("delete", "pod", "brief")
    said = team.why("brief", "The last refused request was for 2Gi")
    assert "Raise its tranche.dev/gpu-memory" in said and "brief no longer exists" in said


@pytest.mark.slow
def test_a_pod_that_bypasses_the_guard(team):
    team.apply(unguarded_pod("cheat", "1Gi", "2Gi"))
    said = team.why("cheat", "is not being enforced.\n  Reason: the pod holds")
    assert "does not go through the guard" in said
    until(lambda: not team.pods())
    team.why("cheat", "evicted for staying over its GPU memory: the pod holds")


def test_a_share_that_went_to_another_container(team):
    both = [container("helper", command=["sleep", "999"]), container("trainer")]
    team.apply(pod("p", "1Gi", containers=both, restartPolicy="Never"))
    said = team.why("p", "has no GPU, because the pod's share belongs to container helper")
    assert "If container trainer needs the GPU" in said and "no GPU memory problem" not in said
