"""The webhook on the nodes' network, for a control plane that cannot reach pods."""

import pytest

from harness.cluster import cluster, pod, settings
from harness.node import Node
from support import until

pytestmark = pytest.mark.slow

EXTENDER_PORT = 8888


def test_pods_are_admitted_with_no_route_to_pods_and_the_extender_stays_off_the_node(
    kubernetes, team
):
    wall = """table ip wall { chain out { type filter hook output priority 0;
        ip daddr 10.244.0.0/16 tcp dport { 8080, 10250 } reject with tcp reset; }; }"""
    with settings(kubernetes, "webhook.hostNetwork=true"):
        kubernetes.kubectl("rollout", "status", "deployment/tranche-webhook", "--timeout=120s")
        cluster("on", "control", "nft", "-f", "-", stdin=wall)
        try:
            # The API server may first try a connection that it had kept to an operator's pod.
            until(lambda: team.apply(pod("p", "2Gi"), check=False).returncode == 0)
            assert team.held("p") == (1, 2048)
            assert "FAIL" not in kubernetes.tranche("doctor", "--no-pod").stdout
            listening = Node(kubernetes).shell("ss -Hltn")
            assert ":10270 " in listening and f":{EXTENDER_PORT} " not in listening
        finally:
            cluster("on", "control", "nft", "delete", "table", "ip", "wall")
    until(lambda: team.apply(pod("after", "1Gi"), dry_run=True, check=False).returncode == 0)
