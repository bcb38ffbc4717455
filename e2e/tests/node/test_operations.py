"""Restarts, outages and upgrades."""

import json
import time

import pytest

from harness.cluster import (
    AGENT,
    IMAGE,
    OPERATOR,
    cluster,
    container,
    pod,
    quota,
    send_signal,
    settings,
    settle,
)
from support import until


def restart_agents(system):
    system.kubectl("delete", "pods", "-l", AGENT)


def kill_agents(system):
    for agent in system.pods("-l", AGENT).values():
        send_signal(agent, "KILL", "agent")

    def is_back(agent):
        (status,) = agent["status"]["containerStatuses"]
        return status["restartCount"] and status["ready"]

    until(lambda: all(map(is_back, system.pods("-l", AGENT).values())))


def restart_operators(system):
    system.kubectl("delete", "pods", "-l", OPERATOR)


def restart_kubelets(_):
    for node in ("node1", "node2"):
        cluster("restart", node, "kubelet")
    time.sleep(10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "disturb", [restart_agents, kill_agents, restart_operators, restart_kubelets]
)
def test_a_restart_disturbs_no_running_container(kubernetes, team, disturb):
    # The kubelet fails this kind of pod if the plugin is slow to come back.
    init = {"name": "init", "image": IMAGE, "command": ["true"]}
    shared = {"annotations": {"tranche.dev/containers": "init,app"}, "initContainers": [init]}
    team.apply(
        quota("team", "100Gi"),
        pod("a", "20Gi", "19Gi", node="node1"),
        pod("b", "20Gi", "19Gi", node="node1", **shared),
        pod("c", "50Gi", "49Gi"),
    )

    def running():
        return {name: team.get("pod", name)["status"]["containerStatuses"] for name in "abc"}

    for name in "abc":
        team.held(name)
    team.kubectl("wait", "--for=condition=Ready", "pods", "--all")
    before = running()
    disturb(kubernetes)
    settle(kubernetes)

    team.apply(
        pod("fits", "4Gi", node="node1"), pod("card", "5Gi", node="node1"), pod("quota", "11Gi")
    )
    assert team.held("fits") == (1, 4096)
    team.event("card", "the most free on one card is 4Gi")
    team.event("quota", 'quota "team" has')
    team.kubectl("wait", "--for=condition=Ready", "pod/a", "pod/b", "pod/c")
    assert running() == before
    for name in "abc":
        assert "exit code 3" in team.run_in(name, "gpu-hold", "1Gi").stderr


@pytest.mark.slow
def test_the_toolkit_is_told_the_pods_own_card_and_a_reserve_is_kept(kubernetes, team):
    with settings(kubernetes, "node.injection=toolkit", "node.reserve=4Gi"):
        settle(kubernetes)
        status = team.get("gpunode", "node2")["status"]
        assert (status["injection"], status["summary"]) == ("toolkit", "1x76Gi")
        script = "echo $NVIDIA_VISIBLE_DEVICES; cat /.tranche/pool/limit; exec sleep 999"
        team.apply(
            pod("p", "25%", node="node2", containers=[container(command=["sh", "-c", script])])
        )
        until(lambda: "end" in team.logs("p"))
        card = status["cards"][0]["uuid"]
        assert team.logs("p") == f"{card}\ntranche-limit 1\n{card} {19 << 30}\nend\n"


@pytest.mark.slow
def test_a_node_that_cannot_be_used_says_why_and_gets_no_pod(kubernetes, team):
    with settings(kubernetes, "node.driverRoot=/nowhere"):
        until(lambda: team.kubectl("get", "gpunodes").stdout.count("NoDriver") == 2)
        assert "set node.driverRoot" in json.dumps(team.get("gpunode", "node1"))
        team.apply(pod("p", "1Gi"))
        team.event("p", "no card is available")
    assert team.held("p") == (1, 1024)
