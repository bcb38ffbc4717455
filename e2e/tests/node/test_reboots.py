"""A node that reboots."""

import pytest

from harness.cluster import booked, cluster, placement, pod, quota, settle, wrapped
from support import until


@pytest.mark.slow
def test_after_a_reboot_workloads_return_and_bare_pods_hold_nothing(kubernetes, team):
    team.apply(
        quota("q", "80Gi"),
        wrapped("Deployment", pod("served", "50Gi", "49Gi")),
        pod("bare", "30Gi", node="node2"),
    )
    until(lambda: len(team.staying()) == 2)
    team.kubectl("wait", "--for=condition=Ready", "pods", "--all", "--timeout=60s")
    (old,) = team.staying() - {"bare"}
    before = placement(team.get("pod", old))
    cluster("reboot", "node2")

    until(lambda: team.phase("bare") == "Failed", 120)
    assert "it holds no GPU memory" in team.why("bare", "was rejected by the kubelet")
    running = "--field-selector=status.phase=Running"
    (new,) = until(lambda: team.pods(running).keys() - {old}, 180)
    assert team.held(new) == (49 * 1024, 50 * 1024) and placement(team.get("pod", new)) == before
    assert "exit code 3" in team.run_in(new, "gpu-hold", "1Gi").stderr
    team.quota_shows("q", booked="50Gi")
    team.apply(pod("rest", "30Gi", node="node2"))
    team.held("rest")
    assert booked(team.pods(running).values()).total() <= 80 << 30
    until(lambda: len(cluster("on", "node2", "ls", "/var/lib/tranche/pods").stdout.split()) == 2)
    settle(kubernetes)
