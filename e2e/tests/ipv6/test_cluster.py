"""The chart, with its default values, on a cluster that has only IPv6."""

import ipaddress
import socket

import pytest

from harness.cluster import Namespace, pod, running_cluster
from support import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kubernetes(worker):
    if not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    with running_cluster("simulated", f"{worker}-ipv6", family="ipv6"):
        yield Namespace("tranche-system")


def test_a_pod_is_placed_limited_and_resized_and_the_doctor_finds_no_fault(kubernetes, team):
    for each in kubernetes.pods().values():
        addresses = each["status"]["podIPs"] + each["status"]["hostIPs"]
        assert {ipaddress.ip_address(address["ip"]).version for address in addresses} == {6}
    team.apply(pod("p", "2Gi", "1Gi"))
    assert team.held("p") == (1024, 2048)
    assert "out of memory" in team.run_in("p", "gpu-hold", "1Gi").stderr
    team.resize("p", "4Gi")
    until(lambda: f" {4 << 30}\n" in team.shell("p", "cat /.tranche/pool/limit"))
    until(lambda: (team.limited("p") or {}).get("status") == "True")
    assert "FAIL" not in kubernetes.tranche("doctor").stdout
