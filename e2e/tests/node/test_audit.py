"""The node's check from outside: conditions, evictions, and memory that belongs to no pool."""

import re
import time

import pytest

from harness.cluster import (
    AGENT,
    cluster,
    container,
    ours,
    pod,
    running_on,
    send_signal,
    settings,
    unguarded_pod,
    wrapped,
)
from harness.node import DRIVER, STATE, Node
from support import BUILT, GIB, ROOT, until

EVERY_CARD = [
    f"LD_LIBRARY_PATH={DRIVER}/usr/lib/x86_64-linux-gnu",
    f"SIMULATED_GPU_DEV={DRIVER}/dev",
]


def limit_condition(team, name, reason):
    return until(lambda: (found := team.limited(name)) and found["reason"] == reason and found)


def unbooked(team):
    return team.get("gpunode", "node2")["status"]["cards"][0]["unbookedUseBytes"]


def reasons(team, name):
    events = team.get("events", "--field-selector", f"involvedObject.name={name}")["items"]
    return {event["reason"] for event in events}


def with_driver(name, hold, **fields):
    """A container that has the node's driver, as NVIDIA's runtime would give it. It takes card 0."""
    command = ["env", *EVERY_CARD, "gpu-hold", hold]
    mounts = [{"name": "driver", "mountPath": DRIVER}]
    return container(name, command=command, volumeMounts=mounts, **fields)


def pod_with_driver(name, node, *containers, share=None, **spec):
    volumes = [{"name": "driver", "hostPath": {"path": DRIVER}}]
    return pod(name, share, node=node, containers=containers, volumes=volumes, **spec)


def test_a_pod_that_stays_over_is_evicted_and_its_neighbour_is_not(team):
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "b"}}
    team.apply({**budget, "spec": {"maxUnavailable": 0, "selector": {}}})
    team.apply(pod("good", "4Gi", "4024Mi", node="node2"))
    team.held("good")
    team.apply(unguarded_pod("cheat", "4Gi", "60Gi", node="node2"))
    over = limit_condition(team, "cheat", "OverLimit")
    assert over["status"] == "False" and "holds 61510 MiB" in over["message"]
    until(lambda: unbooked(team) > 56 * GIB)
    until(lambda: "cheat" not in team.pods())
    assert {"OverLimit", "GpuMemoryOverLimit"} <= reasons(team, "cheat")
    good = limit_condition(team, "good", "Guard")
    assert good["status"] == "True" and "limited to 4Gi of GPU-" in good["message"]
    until(lambda: unbooked(team) == 0)


@pytest.fixture
def divided_node(team):
    """node1, whose card 0 another plugin hands out whole."""

    def allocatable():
        return team.get("node", "node1")["status"]["allocatable"]

    def shared():
        return [card["uuid"] for card in team.get("gpunode", "node1")["status"].get("cards", [])]

    # Not the node's present count, which may still show what the last test did.
    cards, slices = shared(), "192"
    team.kubectl("annotate", "node", "node1", "tranche.dev/cards=1")
    until(lambda: shared() == cards[1:])
    with running_on("node1", BUILT / "whole-cards", cards[0]):
        yield
        team.kubectl("delete", "pods", "--all")
    cluster("on", "node1", "rm", "-f", "/var/lib/kubelet/device-plugins/nvidia-gpu.sock")
    until(lambda: allocatable().get("nvidia.com/gpu", "0") == "0")
    # Unless the agent sees the plugin go while the cards are listed, it waits two minutes for it.
    time.sleep(2)
    team.kubectl("annotate", "node", "node1", "tranche.dev/cards-")
    until(lambda: shared() == cards and allocatable()["tranche.dev/slices"] == slices)


@pytest.mark.slow
def test_a_card_that_a_pod_was_given_whole_does_not_count_against_its_share(team, divided_node):
    def start(name, **fields):
        members = container(), with_driver("second", "8Gi", **fields)
        options = {"share": "2Gi", "annotations": ours(containers="app")}
        team.apply(pod_with_driver(name, "node1", *members, **options))
        assert team.held(name) == (1, 2048) and team.held(name, "second") == (8192, 24576)

    start("given", resources={"limits": {"nvidia.com/gpu": 1}})
    start("taken")
    team.event("taken", "evicted for staying over")
    assert "given" in team.staying() and "OverLimit" not in reasons(team, "given")
    assert team.limited("given")["reason"] == "Guard"


@pytest.mark.slow
def test_a_pod_with_no_share_is_named_and_is_evicted_only_from_booked_memory(team):
    def named():
        nodes = (team.get("gpunode", node)["status"] for node in ("node1", "node2"))
        pods = (each for node in nodes for each in node.get("podsWithoutShare", []))
        return {each["name"].split("-")[0]: each for each in pods}

    def plain(name, node, hold, **spec):
        return pod_with_driver(name, node, with_driver("app", hold), **spec)

    team.apply(pod("most", "60Gi", node="node2"))
    team.apply(pod("all", "100%", node="node1", annotations=ours(gpus="2")))
    team.held("most"), team.held("all")
    team.apply(
        wrapped("DaemonSet", plain("daemon", "node1", "2Gi")),
        plain("critical", "node1", "2Gi", priorityClassName="system-node-critical"),
        plain("small", "node2", "1Gi"),
    )
    found = until(lambda: len(found := named()) == 3 and found)
    assert [name for name in sorted(found) if found[name]["onBookedMemory"]] == [
        "critical",
        "daemon",
    ]
    assert "DaemonSet" in found["daemon"]["exemption"] and "exemption" not in found["small"]
    assert found["small"]["usedBytes"] // GIB == 1
    team.event("small", "the pod has no share, and holds")
    team.event("critical", "it is not evicted, because it has a system priority class")

    team.apply(plain("large", "node2", "30Gi"))
    team.event("large", "evicted for staying on other pods' GPU memory")
    until(lambda: "large" not in team.pods() and "large" not in named())
    assert team.staying() == {"most", "all", "small", "critical", found["daemon"]["name"]}
    assert "GpuMemoryEvictionFailed" not in {each["reason"] for each in team.get("events")["items"]}
    team.kubectl("delete", "daemonset", "daemon")


@pytest.mark.slow
def test_an_eviction_that_is_forbidden_is_reported_and_tried_again(team):
    group = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": team.name}}
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "resources": ["pods"],
        "operations": ["DELETE"],
    }
    here = {"matchLabels": {"kubernetes.io/metadata.name": team.name}}
    policy = {
        "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
        "validations": [{"expression": "false", "message": "frozen", "reason": "Forbidden"}],
    }
    binding = {"policyName": team.name, "validationActions": ["Deny"]}
    kinds = ["ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"]
    team.apply(
        {**group, "kind": kinds[0], "spec": policy}, {**group, "kind": kinds[1], "spec": binding}
    )
    try:
        team.apply(unguarded_pod("cheat", "1Gi", "2Gi"))
        assert "frozen" in team.event("cheat", "could not evict the pod")
        assert "cheat" in team.staying() and not team.condition("cheat", "DisruptionTarget")
    finally:
        team.kubectl("delete", ",".join(kinds), team.name)
    team.event("cheat", "evicted for staying over")
    until(lambda: "cheat" not in team.pods())


@pytest.mark.slow
def test_a_pod_is_audited_whatever_has_become_of_its_record(kubernetes, team):
    damage = {
        "wiped": "umount --lazy *.ledger; rm -r $PWD",
        "emptied": ": >assignments.json",
        "later": "echo '{\"version\": 99}' >assignments.json",
    }
    script = "until [ -e /tmp/go ]; do sleep 0.2; done; exec unguarded /usr/bin/gpu-hold 20Gi"
    waiting = [container(command=["sh", "-c", script])]
    team.apply(*(pod(name, "2Gi", node="node2", containers=waiting) for name in damage))
    for name in damage:
        limit_condition(team, name, "Guard")
    node = Node(kubernetes, "node2")
    agent = node.agent()
    # Stopped, so that it cannot mend a file from memory.
    send_signal(agent, "STOP", "agent")
    for name, command in damage.items():
        uid = team.get("pod", name)["metadata"]["uid"]
        node.shell(f"set -e; cd {STATE}/pods/{uid}; {command}")
    send_signal(agent, "KILL", "agent")
    node.replace_agent()
    assert (
        "has lost the files of the pod's pool"
        in limit_condition(team, "wiped", "NoPool")["message"]
    )
    for name in damage:
        team.run_in(name, "touch", "/tmp/go")
    for name in damage:
        assert "has booked 2048 MiB" in team.event(name, "evicted for staying over")


def test_a_limit_that_is_not_in_force_is_shown(team):
    team.apply(unguarded_pod("slipped", "4Gi", "1Gi"), pod("damaged", "1Gi"))
    team.held("damaged")
    team.run_in("damaged", "sh", "-c", "echo junk 1<>/.tranche/pool/ledger")
    assert "ledger is damaged" in team.run_in("damaged", "gpu-hold", "1Mi").stderr
    assert "ledger is damaged" in limit_condition(team, "damaged", "NoPool")["message"]
    assert "the guard has counted 0 MiB" in limit_condition(team, "slipped", "Uncounted")["message"]


def test_a_pod_whose_limit_has_gone_gets_no_memory(team):
    team.apply(pod("p", "1Gi", node="node2"))
    limit_condition(team, "p", "Guard")
    team.held("p")
    uid = team.get("pod", "p")["metadata"]["uid"]
    cluster("on", "node2", "rm", f"/var/lib/tranche/pods/{uid}/0/limit")
    assert "limit is missing or damaged" in team.run_in("p", "gpu-hold", "1Mi").stderr
    assert limit_condition(team, "p", "NoPool")["status"] == "False"


def test_memory_outside_any_pool_is_shown_and_not_offered(team):
    with running_on("node2", "env", *EVERY_CARD, BUILT / "gpu-hold", "30Gi"):
        until(lambda: 30 * GIB < unbooked(team) < 31 * GIB)
        team.apply(pod("p", "60Gi", "59Gi"))
        team.event("p", "the most free on one card is 51072Mi")
    assert team.held("p") == (59 * 1024, 60 * 1024)


def test_a_pools_containers_share_a_control_device_that_no_other_pod_has(team):
    report = ["sh", "-c", "stat -c %d:%i /dev/nvidiactl; exec gpu-hold 1Mi"]
    pair = [container(name, command=report) for name in ("app", "peer")]
    shared = {"annotations": {"tranche.dev/containers": "app,peer"}, "containers": pair}
    team.apply(*(pod(name, "1Gi", node="node2", **shared) for name in "ab"))
    places = [(name, member) for name in "ab" for member in ("app", "peer")]
    a, a_peer, b, b_peer = (team.held(*place) and team.logs(*place).split()[0] for place in places)
    assert a == a_peer != b == b_peer


@pytest.mark.slow
def test_a_newer_driver_is_tested_first_and_its_own_limit_is_set_only_if_asked(kubernetes, team):
    for node, version in (("node1", "999.1"), ("node2", "615.1")):
        install = [ROOT / "e2e/simulate-gpus", "/run/newer", "81920"]
        cluster("on", node, "sh", "-c", "rm -rf /run/newer")
        cluster("on", node, *install, env={"DRIVER_VERSION": version})
    values = "node.driverRoot=/run/newer", "enforcement.evict=false"
    with settings(kubernetes, *values):
        kubernetes.kubectl("rollout", "status", "daemonset/tranche-node")
        team.apply(pod("default", "4Gi"))
        limit_condition(team, "default", "Guard")
        assert "simulated limit" not in kubernetes.kubectl("logs", "-l", AGENT, "--tail=-1").stdout
        team.kubectl("delete", "pod", "default")

    values += "enforcement.managedMemory=exempt", "enforcement.driverLimit=true"
    with settings(kubernetes, *values):
        kubernetes.kubectl("rollout", "status", "daemonset/tranche-node")
        failed = until(
            lambda: re.search("a process took.*", team.kubectl("describe", "gpunode/node1").stdout)
        )
        assert failed and "cards" not in team.get("gpunode", "node1")["status"]

        team.apply(pod("p", "4Gi"), unguarded_pod("cheat", "1Gi", "2Gi"))
        limit_condition(team, "p", "GuardAndDriver")
        uid = team.get("pod", "p")["metadata"]["uid"]

        def driver_limits():
            """Each that has been set on the pod's own cgroup or within it, in GiB."""
            logs = kubernetes.kubectl("logs", "-l", AGENT, "--tail=-1").stdout
            found = re.findall(rf"simulated limit: GPU-.*{uid}(\S*) 0 (\d+)", logs)
            return [(within, int(limit) // GIB) for within, limit in found]

        assert driver_limits() == [("", 4)]
        team.resize("p", "6Gi")
        until(lambda: driver_limits() == [("", 4), ("", 6)])
        assert "managed exempt" in team.run_in("p", "cat", "/.tranche/pool/limit").stdout

        limit_condition(team, "cheat", "OverLimit")
        team.run_in("p", "sleep", "13")
        assert "deletionTimestamp" not in team.get("pod", "cheat")["metadata"]
        # The agent has no right to delete here, so an attempt would show only in this way.
        assert "GpuMemoryEvictionFailed" not in reasons(team, "cheat")
        team.kubectl("delete", "pods", "--all")
        assert driver_limits() == [("", 4), ("", 6), ("", 80)]
