"""Cards that fail, drivers that come late or are replaced, reboots, and pods that abuse their ledgers."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.api import counters
from harness.cluster import (
    AGENT,
    booked,
    cluster,
    labelled,
    ours,
    placement,
    pod,
    process_of,
    python_pod,
    quota,
    scrape,
    settle,
    unguarded_pod,
    wrapped,
)
from support import ROOT, until

DRIVER = "/run/nvidia/driver"
ON_NODE1 = ["-l", AGENT, "--field-selector=spec.nodeName=node1"]


def tell_nvml(*faults):
    script = f'printf "%s\\n" "$@" >{DRIVER}/new && mv {DRIVER}/new {DRIVER}/usr/lib/x86_64-linux-gnu/faults'
    cluster("on", "node1", "sh", "-c", script, "-", *faults)


class Node:
    """node1, with its two cards."""

    def __init__(self, system):
        self.system = system
        self.cards = [card["uuid"] for card in self.status()["cards"]]

    def status(self):
        return self.system.get("gpunode", "node1")["status"]

    def shows(self, reason="Ready", withheld=()):
        def find():
            status = self.status()
            found = (
                status["conditions"][0]["reason"],
                [(it["uuid"], it["reason"]) for it in status.get("withheld", [])],
            )
            return (
                status
                if found == (reason, [(self.cards[i], why) for i, why in withheld])
                else print(found)
            )

        return until(find)

    def holds_the_driver(self):
        (agent,) = self.system.pods(*ON_NODE1).values()
        folder = Path(f"/proc/{process_of(agent)}")
        files = [(folder / "maps").read_text()]
        for descriptor in (folder / "fd").iterdir():
            with contextlib.suppress(OSError):
                files.append(os.readlink(descriptor))
        return any("nvidia" in it for it in files)

    def kubectl(self, verb, *what):
        self.system.kubectl(verb, "node", "node1", *what, "--overwrite")

    def replace_agent(self):
        self.system.kubectl("delete", "pods", *ON_NODE1)
        self.system.kubectl("rollout", "status", "daemonset/tranche-node", "--timeout=120s")


@pytest.fixture
def node(kubernetes):
    yield (node := Node(kubernetes))
    tell_nvml()
    node.shows()


def on_card(node, name, number, share="20Gi"):
    return pod(name, share, annotations=ours(gpu_uuids=node.cards[number]))


def test_a_fatal_error_withdraws_its_card_alone_until_it_is_reset(kubernetes, node, team):
    team.apply(on_card(node, "victim", 0), on_card(node, "bystander", 1))
    team.held("victim"), team.held("bystander")
    harmless = [f"{card} xid {xid}" for card in (0, 1) for xid in (13, 31, 43, 45)]
    tell_nvml(*harmless, "0 xid 79", "0 reset")
    assert (
        node.shows(withheld=[(0, "Unhealthy")])["withheld"][0]["message"]
        == "GPU 0 had the fatal error XID 79"
    )
    team.event("victim", "its card has been withdrawn")
    team.why("victim", "is on a card that has failed")
    metrics = scrape(kubernetes)
    assert len(counters(metrics, "tranche_card_xid_errors_total")) == 9
    assert counters(metrics, "tranche_card_withheld") == [
        ({"node": "node1", "card": node.cards[0], "reason": "Unhealthy"}, 1)
    ]
    assert (
        "FAIL  card       node1: GPU 0 had"
        in team.tranche("doctor", "--no-pod", check=False).stdout
    )

    team.apply(pod("fits", "4Gi", node="node1"))
    assert team.held("fits") and placement(team.get("pod", "fits"))["app"][0] == node.cards[1]
    team.apply(pod("waits", "4Gi", node="node1"))
    team.event("waits", "the most free on one card is 0")
    node.replace_agent()
    assert "XID 79" in node.shows(withheld=[(0, "Unhealthy")])["withheld"][0]["message"]
    tell_nvml()
    team.held("waits")
    assert {it["status"]["phase"] for it in team.pods().values()} <= {"Running", "Pending"}


def test_a_card_that_vanishes_or_turns_to_mig_is_withdrawn_and_returns(node, team):
    team.apply(on_card(node, "victim", 0))
    team.held("victim")
    for fault, reason in (("mig", "Mig"), ("lost", "Lost")):
        tell_nvml(f"0 {fault}")
        node.shows(withheld=[(0, reason)])
        node.replace_agent()
        node.shows(withheld=[(0, reason)])
        # The pod on the missing card takes none of the other's room.
        team.apply(pod("whole", "100%", node="node1"))
        team.held("whole")
        team.kubectl("delete", "pod", "whole")
        tell_nvml()
        node.shows()
    assert team.phase("victim") == "Running"
    tell_nvml("0 lost", "1 lost")
    node.shows("CardsFailed", [(0, "Lost"), (1, "Lost")])


def test_maintenance_frees_the_driver_forgets_errors_and_evicts_nobody(node, team):
    team.apply(on_card(node, "stays", 1))
    team.held("stays")
    tell_nvml("0 xid 48")
    node.shows(withheld=[(0, "Unhealthy")])
    assert node.holds_the_driver()
    try:
        node.kubectl("annotate", "tranche.dev/maintenance=true")
        until(lambda: not node.holds_the_driver())
        node.shows("Maintenance")
        assert "exit code 3" in team.run_in("stays", "gpu-hold", "20Gi").stderr
    finally:
        node.kubectl("annotate", "tranche.dev/maintenance-")
    node.shows()
    assert team.staying() == {"stays"}


def install_driver(version):
    cluster(
        "on",
        "node1",
        ROOT / "e2e/simulate-gpus",
        f"{DRIVER}.new",
        24576,
        24576,
        env={"DRIVER_VERSION": version},
    )
    cluster("on", "node1", "sh", "-c", f"rm -rf {DRIVER} && mv {DRIVER}.new {DRIVER}")


@pytest.mark.parametrize(
    ("label", "during", "after"),
    [
        ("nvidia.com/gpu-driver-upgrade-state", "pod-deletion-required", "validation-required"),
        ("nvidia.com/gpu.deploy.container-toolkit", "paused-for-driver-upgrade", "true"),
    ],
)
def test_a_driver_upgrade_by_the_gpu_operator_goes_through(node, team, label, during, after):
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "b"}}
    team.apply(
        {**budget, "spec": {"minAvailable": 1, "selector": {"matchLabels": {"safe": "yes"}}}}
    )
    team.apply(
        pod("here", "1Gi", node="node1"),
        labelled(pod("safe", "1Gi", node="node1"), safe="yes"),
        pod("there", "1Gi", node="node2"),
    )
    team.kubectl("wait", "--for=condition=Ready", "pods", "--all", "--timeout=60s")
    (before,) = node.system.pods(*ON_NODE1).values()
    try:
        node.kubectl("label", f"{label}={during}")
        until(lambda: not node.holds_the_driver())
        node.shows("DriverChange")
        # Its driver's pod can restart with no upgrade, and then the node is not cordoned.
        assert team.staying() == {"here", "safe", "there"}
        team.kubectl("cordon", "node1")
        until(lambda: team.pods().keys() == {"safe", "there"})
        team.why("here", "its node's GPU driver is being upgraded")
        team.kubectl("delete", "pdb", "b")
        until(lambda: team.pods().keys() == {"there"})

        cluster("on", "node1", "rm", "-r", DRIVER)
        node.kubectl("label", f"{label}={after}")
        team.kubectl("uncordon", "node1")
        node.shows("NoDriver")
        team.apply(pod("new", "2Gi", node="node1"))
        install_driver("590.1")
        assert team.held("new") == (1, 2048) and node.shows()["driverVersion"] == "590.1"
        team.kubectl("delete", "pods", "--all")
    finally:
        node.kubectl("label", f"{label}-")
        team.kubectl("uncordon", "node1")
        install_driver("580.178.04")
    # With no word from anyone, it notices that its driver's files have gone.
    until(lambda: node.status().get("driverVersion") == "580.178.04")
    assert (
        node.system.get("pod", before["metadata"]["name"])["status"]["containerStatuses"][0][
            "containerID"
        ]
        == before["status"]["containerStatuses"][0]["containerID"]
    )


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
    assert "it holds no GPU memory" in team.why("bare", "was failed by the kubelet")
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


ABUSE = """
import errno, fcntl, os, struct, time
ledger = os.open("/.tranche/pool/ledger", os.O_RDWR)
for grow in (lambda: os.posix_fallocate(ledger, 0, 1 << 30), lambda: [os.pwrite(ledger, b"x" * 4096, at << 12) for at in range(200, 999)]):
    try:
        grow()
    except OSError as error:
        print(errno.errorcode[error.errno])
os.ftruncate(ledger, 0)
os.pwrite(ledger, b"tranche-ledger 1" + b"\\xff" * (135168 - 16), 0)
os.ftruncate(ledger, 1 << 40)
fcntl.lockf(ledger, fcntl.LOCK_EX, 1, 0)
for at in range(20000, 0, -1):
    fcntl.lockf(ledger, fcntl.LOCK_EX, 1, 200000 + 2 * at)
print("done")
time.sleep(999)
"""


def test_a_pod_can_neither_fill_the_disk_nor_stall_the_agent_through_its_ledger(kubernetes, team):
    team.apply(python_pod("abuser", ABUSE, node="node2"))
    assert until(lambda: "done" in (said := team.logs("abuser")) and said).split() == [
        "ENOSPC",
        "ENOSPC",
        "done",
    ]
    team.resize("abuser", "1Gi")
    until(lambda: f" {1 << 30}\n" in team.run_in("abuser", "cat", "/.tranche/pool/limit").stdout)
    team.apply(unguarded_pod("cheat", "1Gi", "2Gi", node="node2"))
    team.event("cheat", "evicted for staying over")
    time.sleep(1)
    assert max(age for _, age in counters(scrape(kubernetes), "tranche_audit_age_seconds")) < 10
    assert "abuser" in str(team.get("gpunode", "node2")["status"]["pods"])
    assert "abuser" in team.tranche("top").stdout and team.why("abuser", "has hit its limit")


def test_chaos_in_short(kubernetes):
    env = {**os.environ, "KEEP_CLUSTER": "1", "PYTHONPATH": str(ROOT / "e2e")}
    subprocess.run([sys.executable, "-m", "chaos", "--pods=60", "--seed=1"], env=env, check=True)
