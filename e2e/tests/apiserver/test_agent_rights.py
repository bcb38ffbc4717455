"""What a node's agent may do in the cluster."""

import json
import re

from harness.cluster import pod, wrapped
from support import until


def as_agent_of(system, node):
    """The flags of a trial request with the token of a node's agent."""
    bound = ["--bound-object-kind=Node", f"--bound-object-name={node}"]
    token = system.kubectl("create", "token", "tranche-node", *bound).stdout.strip()
    return [f"--token={token}", "--dry-run=server"]


def test_an_agent_can_evict_a_pod_with_no_share_unless_it_is_exempt(kubernetes, team):
    team.apply(
        pod("here", nodeName="node1"),
        pod("there", nodeName="node2"),
        pod("critical", nodeName="node1", priorityClassName="system-node-critical"),
        pod("static", nodeName="node1", annotations={"kubernetes.io/config.mirror": "a"}),
        wrapped("DaemonSet", pod("daemon", node="node1")),
    )
    (daemon,) = until(lambda: [name for name in team.staying() if name.startswith("daemon")])
    agent = as_agent_of(kubernetes, "node1")
    team.kubectl("delete", "pod", "here", *agent, "--wait=false")
    for name in ("there", "critical", "static", daemon):
        assert "only its own" in team.kubectl("delete", "pod", name, *agent, check=False).stderr
    team.kubectl("delete", "daemonset", "daemon")


def test_an_agent_can_change_only_what_is_on_its_node(kubernetes, team):
    team.apply(pod("here", "1Gi", node="node1"), pod("there", "1Gi", node="node2"))
    team.placed("here"), team.placed("there")
    agent = as_agent_of(kubernetes, "node1")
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
        "report its events"
        in team.kubectl("create", "-f", "-", *agent, stdin=json.dumps(event), check=False).stderr
    )
    rights = team.kubectl("auth", "can-i", "--list", agent[0]).stdout.splitlines()
    writable = {
        line.split()[0]
        for line in rights
        if re.search(r"create|update|patch|delete|\*]$", line) and "selfsubject" not in line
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
