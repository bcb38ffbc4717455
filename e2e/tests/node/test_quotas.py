"""What a GpuMemoryQuota learns from the nodes' agents."""

import pytest

from harness.cluster import cluster, pod, quota, settle
from support import until


def test_a_quota_shows_what_its_pods_really_use(team):
    team.apply(quota("q", "6Gi"), pod("p", "4Gi", "1Gi"))
    team.quota_shows("q", booked="4Gi", used="1152Mi")


@pytest.mark.slow
def test_maintenance_does_not_shrink_a_quota(kubernetes, team):
    team.apply(quota("q", "25%"))
    team.quota_shows("q", limit="32Gi")
    cluster("kubectl", "annotate", "node", "node2", "tranche.dev/maintenance=true")
    try:
        until(lambda: "cards" not in team.get("gpunode", "node2")["status"])
        team.apply(pod("moved", "20Gi"))
        assert team.held("moved") == (1, 20480)
        team.quota_shows("q", limit="32Gi", booked="20Gi")
    finally:
        cluster("kubectl", "annotate", "node", "node2", "tranche.dev/maintenance-")
        settle(kubernetes)
    assert "away" not in team.get("gpunode", "node2")["status"]
