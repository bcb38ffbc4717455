"""`tranche doctor`, with agents and a test pod."""

import re

import pytest

from harness.cluster import settings
from support import until


def test_it_tries_every_part(kubernetes, team):
    said = team.tranche("doctor", "--node", "node2").stdout
    parts = ["cluster", "operator", "webhook", "scheduler", "agents", "driver", "runtime", "pod"]
    assert [*dict.fromkeys(re.findall(r"^ok +(\w+)", said, re.MULTILINE))] == parts, said
    assert "its operator is placing pods" in said
    assert "on node2, a test pod with a limit of 1Gi saw a card of 1Gi" in said
    until(lambda: not any("doctor" in name for name in kubernetes.pods()))


@pytest.mark.slow
def test_it_says_what_to_change(kubernetes, team):
    with settings(kubernetes, "operator.replicas=0", "node.driverRoot=/nowhere"):
        until(lambda: team.kubectl("get", "gpunodes").stdout.count("NoDriver") == 2)

        def run_without_a_leader():
            done = team.tranche("doctor", check=False)
            return "FAIL  scheduler" in done.stdout and done

        done = until(run_without_a_leader)
        assert done.returncode == 1 and "FAIL  webhook" in done.stdout
        assert "Set operator.replicas" in done.stdout and "set node.driverRoot" in done.stdout
