"""The webhook while the operator is away, and while its certificate changes."""

import re

import pytest

from harness.cluster import pod, quota
from support import until


def test_with_the_operator_down_other_pods_are_created_as_usual(plane, team):
    plane.stop("operator0")
    team.apply(pod("plain", annotations={"tranche.example.com/x": "y"}))
    until(lambda: team.phase("plain") == "Running")
    assert "pods.tranche.dev" in team.refusal(pod("p", "1Gi"))
    team.apply(*(quota(f"q{i}", v) for i, v in enumerate(["4 gi", "25 %", "0.25", "1.5TB", 0])))
    for limit in (4096, "4096", "-1Gi", "lots", "150%", "512m", "1.2.3Gi"):
        assert "write an amount such as" in team.refusal(quota("bad", limit))
    team.apply(pod("plain", annotations={"note": "x"}))


@pytest.mark.slow
def test_certificates_are_renewed_without_a_failed_call(plane, team):
    def served():
        logs = plane.log("operator0") + plane.log("operator1")
        return set(re.findall(r'"serving a new certificate","expires":(\d+)', logs))

    with plane.settings("webhook.certificateLifetime=20s"):
        plane.start_operator(1)
        before = served()
        until(lambda: team.apply(pod("p", "1Gi"), dry_run=True) and len(served() - before) >= 2, 90)
        # A new replica means new connections, and so a handshake with the newest certificate.
        plane.stop("operator1")
        plane.restart_operator()
        team.apply(pod("p", "1Gi"), dry_run=True)
