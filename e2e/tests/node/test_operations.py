"""Restarts, outages and upgrades."""

import json
import re
import socket
import subprocess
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
from support import ROOT, until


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
    team.event("quota", "quota team has")
    team.kubectl("wait", "--for=condition=Ready", "pod/a", "pod/b", "pod/c")
    assert running() == before
    for name in "abc":
        assert "exit code 3" in team.run_in(name, "gpu-hold", "1Gi").stderr


def test_with_the_operator_down_other_pods_are_created_as_usual(kubernetes, team):
    with settings(kubernetes, "operator.replicas=0"):
        until(lambda: not kubernetes.pods("-l", OPERATOR))
        sleeper = container(command=["sleep", "999"])
        team.apply(pod("plain", annotations={"tranche.example.com/x": "y"}, containers=[sleeper]))
        until(lambda: team.phase("plain") == "Running")
        assert "pods.tranche.dev" in team.refusal(pod("p", "1Gi"))
        team.apply(*(quota(f"q{i}", v) for i, v in enumerate(["4 gi", "25 %", "0.25", "1.5TB", 0])))
        for limit in (4096, "4096", "-1Gi", "lots", "150%", "512m", "1.2.3Gi"):
            assert "write an amount such as" in team.refusal(quota("bad", limit))
        team.apply(pod("plain", annotations={"note": "x"}, containers=[sleeper]))


def test_certificates_are_renewed_without_a_failed_call(kubernetes, team):
    def served():
        logs = kubernetes.kubectl("logs", "-l", OPERATOR, "-c", "operator", "--tail=-1").stdout
        return set(re.findall(r'"serving a new certificate","expires":(\d+)', logs))

    with settings(kubernetes, "webhook.certificateLifetime=20s"):
        settle(kubernetes)
        until(lambda: len(kubernetes.pods("-l", OPERATOR)) == 2)
        before = served()
        until(lambda: team.apply(pod("p", "1Gi"), dry_run=True) and len(served() - before) >= 2, 90)
        # New replicas mean new connections, and so a handshake with the newest certificate.
        restart_operators(kubernetes)
        settle(kubernetes)
        until(lambda: team.apply(pod("p", "1Gi"), dry_run=True, check=False).returncode == 0, 15)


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


def test_a_node_that_cannot_be_used_says_why_and_gets_no_pod(kubernetes, team):
    with settings(kubernetes, "node.driverRoot=/nowhere"):
        until(lambda: team.kubectl("get", "gpunodes").stdout.count("NoDriver") == 2)
        assert "set node.driverRoot" in json.dumps(team.get("gpunode", "node1"))
        team.apply(pod("p", "1Gi"))
        team.event("p", "no card is on offer")
    assert team.held("p") == (1, 1024)


def test_a_pushed_chart_names_the_pushed_image(kubernetes, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    config = {"version": "0.1", "storage": {"inmemory": {}}, "http": {"addr": address}}
    (tmp_path / "config.yml").write_text(json.dumps(config))

    def run(*command, check=True):
        return subprocess.run(command, capture_output=True, text=True, check=check)

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["docker-registry", "serve", tmp_path / "config.yml"], **quiet) as server:
        try:
            until(lambda: run("crane", "catalog", address, check=False).returncode == 0)
            printed = run("env", f"REGISTRY={address}/team/", ROOT / "scripts/push").stdout.split()
            assert printed[:2] == ["helm", "install"]
            rendered = run(
                "helm", "template", *printed[2:], "--kube-version=v1.34.2-eks-abc"
            ).stdout
            images = set(re.findall(r'image: "(.*)"', rendered))
            (ours,) = images - {"registry.k8s.io/kube-scheduler:v1.34.2"}
            assert ours.startswith(f"{address}/team/tranche:")
            assert "PASS" in run("crane", "validate", "--remote", ours).stdout
        finally:
            server.kill()
