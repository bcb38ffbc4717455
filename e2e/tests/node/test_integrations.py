"""Managed clusters, as far as they are imitated with real nodes."""

import pytest

from harness.cluster import cluster, pod


@pytest.mark.parametrize("taint", ["nvidia.com/gpu=present:NoSchedule", "sku=gpu:NoSchedule"])
def test_tainted_gpu_nodes_are_tolerated(kubernetes, team, taint):
    cluster("kubectl", "taint", "node", "node2", taint)
    try:
        team.apply(pod("p", "40Gi"))
        assert team.held("p") == (1, 40960)
        agents = kubernetes.get("daemonset", "tranche-node")["status"]
        assert (agents["desiredNumberScheduled"], agents["numberMisscheduled"]) == (2, 0)
    finally:
        cluster("kubectl", "taint", "node", "node2", f"{taint}-")
