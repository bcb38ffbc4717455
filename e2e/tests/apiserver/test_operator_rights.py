"""What the operator's token may write. Every other test here runs the operator under the same rules."""

import json

import pytest

from harness.cluster import container, labelled, pod, priority_class
from harness.plane import NAMESPACE
from support import until

CONTESTED = {"key": "tranche.dev/contested", "effect": "NoSchedule"}


@pytest.fixture(scope="module", autouse=True)
def may_read(kubernetes):
    """kubectl reads what it patches, which the operator does not."""
    reads = ["--verb=get", "--resource=pods/status,nodes/status,gpunodes,gpunodes/status"]
    account = f"--serviceaccount={NAMESPACE}:tranche-operator"
    kubernetes.kubectl("create", "clusterrole", "reader", *reads)
    kubernetes.kubectl("create", "clusterrolebinding", "reader", "--clusterrole=reader", account)
    until(lambda: not as_operator(kubernetes, "auth", "can-i", "get", "gpunodes", "-A"))
    yield
    kubernetes.kubectl("delete", "clusterrole,clusterrolebinding", "reader")


def as_operator(namespace, *arguments, stdin=None):
    """Gives the refusal, if there is one."""
    who = f"--as=system:serviceaccount:{NAMESPACE}:tranche-operator"
    done = namespace.kubectl(who, *arguments, stdin=stdin, check=False)
    return done.stdout + done.stderr if done.returncode else ""


def try_patch(namespace, target, patch, *flags):
    arguments = ["patch", target, "--dry-run=server", "-p", json.dumps(patch), *flags]
    return as_operator(namespace, *arguments)


def try_create(namespace, path, body):
    return as_operator(namespace, "create", f"--raw={path}", "-f-", stdin=json.dumps(body))


def metadata(**fields):
    return {"metadata": fields}


def test_on_pods_it_writes_only_what_is_its_own(team):
    gates = [{"name": "tranche.dev/quota"}, {"name": "example.com/wait"}]
    team.apply(pod("ours", "1Gi", schedulingGates=gates), pod("plain", node="nowhere"))
    status, touch = "--subresource=status", metadata(annotations={"tranche.dev/touched": "now"})

    def ungate(name):
        return {"spec": {"schedulingGates": [{"name": name, "$patch": "delete"}]}}

    def condition(kind):
        return {"status": {"conditions": [{"type": kind, "status": "True"}]}}

    for arguments in [
        ("pod/ours", touch),
        ("pod/ours", touch, status),
        ("pod/ours", ungate("tranche.dev/quota")),
        ("pod/ours", condition("tranche.dev/GpuMemoryResized"), status),
        ("pod/plain", condition("DisruptionTarget"), status),
    ]:
        assert not try_patch(team, *arguments), arguments
    for arguments in [
        ("pod/ours", {"spec": {"containers": [{"name": "app", "image": "other"}]}}),
        ("pod/ours", {"spec": {"activeDeadlineSeconds": 1}}),
        ("pod/ours", ungate("example.com/wait")),
        ("pod/ours", metadata(labels={"app": "database"})),
        ("pod/ours", metadata(labels={"app": "database"}), status),
        ("pod/ours", metadata(annotations={"example.com/note": "x"})),
        ("pod/ours", metadata(annotations={"tranche.dev/gpu-memory": "2Gi"})),
        ("pod/ours", metadata(finalizers=["example.com/keep"])),
        ("pod/ours", {"status": {"podIP": "10.244.9.9"}}, status),
        ("pod/ours", condition("Ready"), status),
        ("pod/plain", touch),
    ]:
        assert "tranche-operator-pods" in try_patch(team, *arguments), arguments


def test_on_nodes_it_writes_only_its_taints(plane, team):
    def taints(*each):
        return {"spec": {"taints": [theirs, *each]}}

    theirs = {"key": "example.com/theirs", "effect": "NoSchedule"}
    plane.call("PATCH", "/api/v1/nodes/node1", taints())
    assert not try_patch(team, "node/node1", taints(CONTESTED))
    for patch in [
        metadata(labels={"trusted": "yes"}),
        metadata(annotations={"tranche.dev/cards": "none"}),
        {"spec": {"unschedulable": True}},
        {"spec": {"taints": None}},
        taints({**theirs, "key": "example.com/more"}),
        taints({**CONTESTED, "effect": "NoExecute"}),
    ]:
        assert "only its own taints" in try_patch(team, "node/node1", patch), patch
    for status in [
        {"capacity": {"nvidia.com/gpu": "8"}},
        {"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}]},
    ]:
        refusal = try_patch(team, "node/node1", {"status": status}, "--subresource=status")
        assert "only the resources microsoft.com/directx" in refusal, status


def test_it_can_mark_a_gpunode_not_ready_and_change_nothing_else(team):
    def report(**status):
        flags = ["--subresource=status", "--type=merge"]
        patch = ["patch", "gpunode/node1", "-p", json.dumps({"status": status}), *flags]
        return as_operator(team, *patch)

    (ready,) = team.get("gpunode", "node1")["status"]["conditions"]
    assert not report(conditions=[{**ready, "status": "False"}])
    assert "mark it as not ready" in report(conditions=[ready])
    assert "mark it as not ready" in report(cards=[])


def test_it_creates_only_placeholders_and_cannot_make_one_run(plane, kubernetes, team):
    pods, name = f"{kubernetes.path}/pods", "stand-in-x"
    placeholder = pod(name, schedulerName="tranche-stand-in")
    binding = {**metadata(name=name), "target": {"name": "node1"}}
    with plane.settings("autoscaler.enabled=true"):
        for refused in [
            pod(name),
            pod(name, schedulerName="tranche-stand-in", nodeName="node1"),
            pod("other", schedulerName="tranche-stand-in"),
        ]:
            assert "only placeholder pods" in try_create(kubernetes, pods, refused)
        assert not try_create(kubernetes, pods, placeholder)
        for path in (f"{pods}/{name}/binding", f"{kubernetes.path}/bindings"):
            assert "may not bind" in try_create(kubernetes, path, binding)
        kubernetes.kubectl("delete", "pod", name)

    team.apply(pod(name, schedulerName="none"))
    path = f"{team.path}/pods/{name}/binding"
    annotated = {**binding, **metadata(name=name, annotations={"example.com/note": "x"})}
    for refused in (annotated, labelled(binding, app="database")):
        assert "only the tranche.dev/placement" in try_create(team, path, refused)


@pytest.mark.parametrize("kind", ["mutating", "validating"])
def test_it_cannot_point_its_webhooks_elsewhere(team, kind):
    def change(operation, path, value):
        patch = [{"op": operation, "path": f"/webhooks/{path}", "value": value}]
        return try_patch(team, f"{kind}webhookconfiguration/tranche", patch, "--type=json")

    assert not change("add", "0/clientConfig/caBundle", "")
    for refused in [
        ("add", "0/clientConfig/service/name", "other"),
        ("add", "0/rules/0/resources/-", "secrets"),
        ("remove", "0/matchConditions", None),
        ("remove", "0", None),
    ]:
        assert "only the caBundle" in change(*refused), refused


def test_it_takes_no_other_lease_and_mints_no_token(plane, kubernetes):
    leases = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases"
    assert "its own Lease" in try_create(kubernetes, leases, metadata(name="kube-scheduler"))

    owner = {"kubernetes.io/service-account.name": "tranche-node"}
    secret = {"apiVersion": "v1", "kind": "Secret", **metadata(name="tranche", annotations=owner)}
    secret["type"] = "kubernetes.io/service-account-token"
    plane.stop("operator0")
    kubernetes.kubectl("delete", "secret", "tranche")
    apply = ["apply", "--server-side", "--validate=false", "-f-"]
    assert "its own Secret" in as_operator(kubernetes, *apply, stdin=json.dumps(secret))


def test_its_scheduler_binds_volumes_but_it_cannot_hand_one_over(team):
    storage = {"storageClassName": team.name, "accessModes": ["ReadWriteOnce"]}
    named, size = metadata(name=team.name), {"storage": "1Gi"}
    late = {"provisioner": "example.com/none", "volumeBindingMode": "WaitForFirstConsumer"}
    volume = {**storage, "capacity": size, "hostPath": {"path": "/data"}}
    claim = {**storage, "resources": {"requests": size}}
    team.apply(
        {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", **named, **late},
        {"apiVersion": "v1", "kind": "PersistentVolume", **named, "spec": volume},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", **named, "spec": claim},
        pod("p", "1Gi", volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": team.name}}]),
    )
    assert team.placed("p") == 1024
    for spec in ({"claimRef": None}, {"persistentVolumeReclaimPolicy": "Delete"}):
        assert "a free volume" in try_patch(team, f"pv/{team.name}", {"spec": spec})


def test_its_scheduler_can_still_preempt_a_pod_with_no_share(team):
    large = {"node": "node1", "containers": [container(resources={"requests": {"cpu": "60"}})]}
    team.apply(priority_class(team.name, 100), pod("plain", **large))
    until(lambda: team.phase("plain") == "Running")
    team.apply(pod("urgent", "1Gi", priorityClassName=team.name, **large))
    assert team.placed("urgent") == 1024 and "plain" not in team.pods()
