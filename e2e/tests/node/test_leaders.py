"""What the kubelet does about a leader that hangs."""

import time

import pytest

from harness.cluster import leader, pod, send_signal, settle
from support import until


@pytest.mark.slow
def test_a_stopped_operator_beside_a_live_scheduler_is_soon_replaced(kubernetes, team):
    def restarts():
        statuses = kubernetes.get("pod", old["metadata"]["name"])["status"]["containerStatuses"]
        return [status["restartCount"] for status in statuses]

    old = leader(kubernetes)
    before = restarts()
    team.apply(pod("p", "1Gi", schedulingGates=[{"name": "example.com/wait"}]))
    try:
        send_signal(old, "STOP", "operator")
        stopped = time.monotonic()
        team.api.call("PATCH", f"{team.path}/pods/p", {"spec": {"schedulingGates": None}})
        team.placed("p", seconds=40)
        print(f"placed after {time.monotonic() - stopped:.1f} s")
        until(lambda: all(now > then for now, then in zip(restarts(), before, strict=True)))
    finally:
        send_signal(old, "CONT", "operator")
    assert team.held("p") == (1, 1024)
    settle(kubernetes)
