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
    said = team.why(
        "greedy", "2 times. The limit is 4Gi, and the last time it was refused 6Gi more"
    )
    assert "Restart the program to use a raise" in said
    team.kubectl(*re.search(r"kubectl (annotate .*=7Gi)", said)[1].split())
    assert "use less" not in team.why("greedy", "that request would now fit")
    assert "held 5120" in team.run_in("greedy", "timeout", "1", "gpu-hold", "5Gi").stdout
    assert (
        len(
            team.get(
                "events", "--field-selector=reason=GpuMemoryRefused,involvedObject.name=greedy"
            )["items"]
        )
        == 1
    )

    team.event("brief", "which takes a share of at least 2304Mi")
    team.kubectl("delete", "pod", "brief")
    said = team.why("brief", "refused 2Gi more")
    assert "Raise its tranche.dev/gpu-memory" in said and "brief has gone" in said


@pytest.mark.slow
def test_a_pod_that_gets_round_the_guard(team):
    team.apply(unguarded_pod("cheat", "1Gi", "2Gi"))
    assert "gets round the guard" in team.why("cheat", "is not held by its limit: it holds")
    until(lambda: not team.pods())
    team.why("cheat", "was evicted for staying over its GPU memory: it holds")


def test_a_share_that_went_to_another_container(team):
    both = [container("helper", command=["sleep", "999"]), container("trainer")]
    team.apply(pod("p", "1Gi", containers=both, restartPolicy="Never"))
    said = team.why("p", "and has no card: the share is in helper")
    assert "If trainer needs a card" in said and "lacks no" not in said
