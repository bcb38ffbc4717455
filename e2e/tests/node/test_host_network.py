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
    routes = [("10.244.1.0/24", "10.200.1.2"), ("10.244.2.0/24", "10.200.2.2")]
    # Replies to the operator's pods still need their routes, so only new connections are stopped.
    wall = f"""table ip wall {{ chain out {{ type filter hook output priority 0;
        ip daddr {{ {", ".join(pods for pods, _ in routes)} }} ct state new reject; }}; }}"""
    with settings(kubernetes, "webhook.hostNetwork=true"):
        kubernetes.kubectl("rollout", "status", "deployment/tranche-webhook", "--timeout=120s")
        cluster("on", "control", "nft", "-f", "-", stdin=wall)
        try:
            (found,) = kubernetes.get("endpointslices", "-l", "kubernetes.io/service-name=tranche")[
                "items"
            ]
            assert {each["addresses"][0] for each in found["endpoints"]} == {n for _, n in routes}
            team.apply(pod("p", "2Gi"))
            assert team.held("p") == (1, 2048)
            assert "FAIL" not in kubernetes.tranche("doctor", "--no-pod").stdout
            listening = Node(kubernetes).shell("ss -Hltn")
            assert ":10270 " in listening and f":{EXTENDER_PORT} " not in listening
        finally:
            cluster("on", "control", "nft", "delete", "table", "ip", "wall")
    until(lambda: team.apply(pod("after", "1Gi"), dry_run=True, check=False).returncode == 0)
