"""The node's check from outside: conditions, evictions, and memory that belongs to no pool."""

import json
import re

from harness.cluster import AGENT, cluster, container, pod, running_on, settings, unguarded_pod
from support import BUILT, GIB, ROOT, until

DRIVER = "/run/nvidia/driver"


def verdict(team, name, reason):
    return until(lambda: (found := team.limited(name)) and found["reason"] == reason and found)


def unbooked(team):
    return team.get("gpunode", "node2")["status"]["cards"][0]["unbookedUseBytes"]


def test_a_pod_that_stays_over_is_evicted_and_its_neighbour_is_not(team):
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "b"}}
    team.apply({**budget, "spec": {"maxUnavailable": 0, "selector": {}}})
    team.apply(pod("good", "4Gi", "4024Mi", node="node2"))
    team.held("good")
    team.apply(unguarded_pod("cheat", "4Gi", "60Gi", node="node2"))
    over = verdict(team, "cheat", "OverLimit")
    assert over["status"] == "False" and "holds 61510 MiB" in over["message"]
    until(lambda: unbooked(team) > 56 * GIB)
    until(lambda: "cheat" not in team.pods())
    reasons = {event["reason"] for event in team.get("events")["items"]}
    assert {"OverLimit", "GpuMemoryOverLimit"} <= reasons
    good = verdict(team, "good", "Guard")
    assert good["status"] == "True" and "limited to 4Gi of GPU-" in good["message"]
    until(lambda: unbooked(team) == 0)


def test_a_limit_that_is_not_in_force_is_shown(team):
    team.apply(unguarded_pod("slipped", "4Gi", "1Gi"), pod("damaged", "1Gi"))
    team.held("damaged")
    team.run_in("damaged", "sh", "-c", "echo junk 1<>/.tranche/pool/ledger")
    assert "ledger is damaged" in team.run_in("damaged", "gpu-hold", "1Mi").stderr
    assert "ledger is damaged" in verdict(team, "damaged", "NoPool")["message"]
    assert "the guard has counted 0 MiB" in verdict(team, "slipped", "Uncounted")["message"]


def test_a_pod_whose_limit_has_gone_gets_no_memory(team):
    team.apply(pod("p", "1Gi", node="node2"))
    verdict(team, "p", "Guard")
    team.held("p")
    uid = team.get("pod", "p")["metadata"]["uid"]
    cluster("on", "node2", "rm", f"/var/lib/tranche/pods/{uid}/0/limit")
    assert "limit is missing or damaged" in team.run_in("p", "gpu-hold", "1Mi").stderr
    assert verdict(team, "p", "NoPool")["status"] == "False"


def test_memory_outside_any_pool_is_shown_and_not_offered(team):
    env = [f"LD_LIBRARY_PATH={DRIVER}/usr/lib/x86_64-linux-gnu", f"SIMULATED_GPU_DEV={DRIVER}/dev"]
    with running_on("node2", "env", *env, BUILT / "gpu-hold", "30Gi"):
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
    a, a_peer, b, b_peer = (team.held(*it) and team.logs(*it).split()[0] for it in places)
    assert a == a_peer != b == b_peer


def test_an_agent_can_change_only_what_is_on_its_node(kubernetes, team):
    team.apply(pod("here", "1Gi", node="node1"), pod("there", "1Gi", node="node2"))
    team.held("here"), team.held("there")
    (own,) = kubernetes.pods("-l", AGENT, "--field-selector=spec.nodeName=node1")
    token = kubernetes.kubectl(
        "create", "token", "tranche-node", "--bound-object-kind=Pod", f"--bound-object-name={own}"
    )
    agent = [f"--token={token.stdout.strip()}", "--dry-run=server"]
    team.kubectl("delete", "pod", "here", *agent, "--wait=false")
    assert "only its own" in team.kubectl("delete", "pod", "there", *agent, check=False).stderr
    for name, patch, refusal in (
        ("here", {"status": {"message": "x"}}, ""),
        ("there", {"status": {"message": "x"}}, "only its own"),
        ("here", {"metadata": {"labels": {"app": "bank"}}}, "only a pod's status"),
        ("here", {"metadata": {"annotations": {"a": "b"}}}, "only a pod's status"),
    ):
        # The agent may patch a status but not read it, which `kubectl patch` does first.
        flags = ["--server-side", "--force-conflicts", "--subresource=status", *agent]
        flags.append("--field-manager=agent")
        named = {"metadata": {"name": name, **patch.get("metadata", {})}}
        text = json.dumps({"apiVersion": "v1", "kind": "Pod", **patch, **named})
        done = team.kubectl("apply", "-f", "-", *flags, stdin=text, check=False)
        assert refusal in done.stderr and (done.returncode == 0) == (not refusal), done.stderr
    event = {"apiVersion": "events.k8s.io/v1", "kind": "Event", "metadata": {"name": "e"}}
    event |= {
        "eventTime": "2030-01-01T00:00:00.000000Z",
        "type": "Normal",
        "action": "A",
        "reason": "R",
    }
    event |= {"reportingController": "tranche.dev/node", "reportingInstance": "node2"}
    event["regarding"] = {"kind": "Pod", "namespace": team.name, "name": "there"}
    assert (
        "sign its events"
        in team.kubectl("create", "-f", "-", *agent, stdin=json.dumps(event), check=False).stderr
    )
    rights = team.kubectl("auth", "can-i", "--list", agent[0]).stdout.splitlines()
    writable = {
        it.split()[0]
        for it in rights
        if re.search(r"create|update|patch|delete|\*]$", it) and "selfsubject" not in it
    }
    assert writable == {
        "events.events.k8s.io",
        "gpunodes.tranche.dev",
        "gpunodes.tranche.dev/status",
        "pods",
        "pods/status",
    }
    for node, answer in (("node1", "already exists"), ("node2", "only its own")):
        gpu_node = {"apiVersion": "tranche.dev/v1alpha1", "kind": "GpuNode", "spec": {}}
        text = json.dumps({**gpu_node, "metadata": {"name": node}})
        assert answer in team.kubectl("create", "-f", "-", *agent, stdin=text, check=False).stderr


def test_a_newer_driver_is_tested_first_and_its_own_limit_is_set(kubernetes, team):
    for node, version in (("node1", "999.1"), ("node2", "615.1")):
        install = [ROOT / "e2e/simulate-gpus", "/run/newer", "81920"]
        cluster("on", node, "sh", "-c", "rm -rf /run/newer")
        cluster("on", node, *install, env={"DRIVER_VERSION": version})
    values = "node.driverRoot=/run/newer", "enforcement.evict=false"
    with settings(kubernetes, *values, "enforcement.managedMemory=exempt"):
        kubernetes.kubectl("rollout", "status", "daemonset/tranche-node")
        failed = until(
            lambda: re.search("a process took.*", team.kubectl("describe", "gpunode/node1").stdout)
        )
        assert failed and "cards" not in team.get("gpunode", "node1")["status"]

        team.apply(pod("p", "4Gi"), unguarded_pod("cheat", "1Gi", "2Gi"))
        verdict(team, "p", "GuardAndDriver")
        uid = team.get("pod", "p")["metadata"]["uid"]
        logs = kubernetes.kubectl("logs", "-l", AGENT, "--tail=-1").stdout
        assert (
            len(re.findall(f"simulated limit: GPU-.*{uid.replace('-', '.')}.* 0 {4 * GIB}", logs))
            == 2
        )
        assert "managed exempt" in team.run_in("p", "cat", "/.tranche/pool/limit").stdout

        verdict(team, "cheat", "OverLimit")
        team.run_in("p", "sleep", "13")
        assert "deletionTimestamp" not in team.get("pod", "cheat")["metadata"]
        team.kubectl("delete", "pods", "--all")
