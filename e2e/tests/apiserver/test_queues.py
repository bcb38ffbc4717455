"""What Kueue and node autoscalers see. They are imitated, the latter by the stock scheduler."""

import json

import pytest

from harness.cluster import cluster, container, ours, pod, quota, wrapped
from support import until

SLICES = "tranche.dev/slices"
# Under this name the webhook leaves a copy of a placeholder to the stock scheduler.
OTHER_SLICES = "example.com/slices"
TYPE = "node.kubernetes.io/instance-type"


@pytest.fixture(scope="module", autouse=True)
def switched_on(control_plane):
    control_plane.reset_replicas()
    with control_plane.settings("autoscaler.enabled=true", "jobs.writeSlices=true"):
        yield


def scheduling(namespace, name):
    """Both autoscalers act on the reason Unschedulable, and on no other."""
    return until(lambda: namespace.condition(name, "PodScheduled")).get("reason")


def test_a_suspended_job_shows_its_slices_and_is_placed_once_it_is_let_go(team):
    job = wrapped("Job", pod("j", "default", annotations=ours(gpus="2")))
    job["spec"]["suspend"] = True
    job["spec"]["template"]["spec"]["schedulingGates"] = [{"name": "kueue.x-k8s.io/topology"}]
    team.apply(quota("q", "9Gi", perPod={"default": "4Gi"}), job)
    (app,) = team.get("job", "j")["spec"]["template"]["spec"]["containers"]
    assert app["resources"]["requests"] == {SLICES: "32"}
    team.apply(job)

    flavour = {"spec": {"nodeSelector": {"kubernetes.io/hostname": "node1"}}}
    team.kubectl(
        "patch", "job/j", "-p", json.dumps({"spec": {"suspend": False, "template": flavour}})
    )
    (name,) = until(team.pods)
    assert scheduling(team, name) == "SchedulingGated"
    gate = {"name": "kueue.x-k8s.io/topology", "$patch": "delete"}
    team.kubectl("patch", "pod", name, "-p", json.dumps({"spec": {"schedulingGates": [gate]}}))
    assert team.placed(name) == 4096


def test_a_pod_that_waits_for_quota_is_hidden_however_full_the_cluster(team):
    team.apply(quota("q", "80Gi"))
    team.quota_shows("q", limit="80Gi")
    team.apply(*(pod(name, "80Gi") for name in "abc"))
    team.placed("a")
    team.event("c", "held back until its quota has room")
    assert [scheduling(team, name) for name in "bc"] == ["SchedulingGated"] * 2
    team.quota_shows("q", waitingPods=2)
    team.apply(quota("q", "160Gi"))
    until(lambda: scheduling(team, "b") == "Unschedulable")
    assert scheduling(team, "c") == "SchedulingGated"


@pytest.fixture
def placeholders(kubernetes):
    return lambda: kubernetes.pods("-l", "app.kubernetes.io/component=tranche-stand-in")


def test_a_pod_that_fits_no_card_has_a_placeholder_that_needs_a_new_node(
    kubernetes, team, placeholders
):
    def add_node(name, kind):
        sizes = {"cpu": "8", "pods": "9", OTHER_SLICES: "192"}
        labels = {"kubernetes.io/hostname": name, TYPE: kind, "pool": "gpu"}
        node = {"metadata": {"name": name, "labels": labels}, "status": {"allocatable": sizes}}
        team.kubectl("create", "--raw=/api/v1/nodes", "-f-", stdin=json.dumps(node))
        team.kubectl("patch", "node", name, "-p", '{"spec": {"taints": null}}')

    cluster("kubectl", "label", "node", "node1", f"{TYPE}=small", "pool=gpu")
    team.apply(pod("a", "1Gi", node="node1"))
    app = container(resources={"requests": {"cpu": "100m"}})
    team.apply(pod("big", "30Gi", containers=[app], nodeSelector={"pool": "gpu"}))
    ((name, placeholder),) = until(placeholders).items()
    assert scheduling(kubernetes, name) == "Unschedulable"
    requests = placeholder["spec"]["containers"][0]["resources"]["requests"]
    assert requests == {"cpu": "100m", SLICES: "120"}

    spec = {**placeholder["spec"], "schedulerName": "default-scheduler"}
    spec["tolerations"].append({"key": "node.kubernetes.io/not-ready", "operator": "Exists"})
    copy = json.dumps({**pod("trial"), "spec": spec}).replace(SLICES, OTHER_SLICES)
    add_node("another-small", "small")
    team.kubectl("create", "-f-", stdin=copy)
    assert scheduling(team, "trial") == "Unschedulable"
    add_node("large", "large")
    until(lambda: team.get("pod", "trial")["spec"].get("nodeName") == "large")
    team.kubectl("delete", "pod", "big")
    until(lambda: not placeholders())


def test_a_placeholder_has_the_pods_priority_overhead_and_own_resources(team, placeholders):
    team.kubectl("create", "priorityclass", team.name, "--value=-20")
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "sandbox"}
    team.apply(
        {**runtime, "metadata": {"name": team.name}, "overhead": {"podFixed": {"cpu": "7m"}}}
    )
    classes = {"priorityClassName": team.name, "runtimeClassName": team.name}
    team.apply(pod("big", "30Gi", node="node1", resources={"requests": {"cpu": "300m"}}, **classes))
    (placeholder,) = until(placeholders).values()
    spec = placeholder["spec"]
    assert (spec["priority"], spec["overhead"]) == (-20, {"cpu": "7m"})
    assert spec["resources"]["requests"]["cpu"] == "300m"
    team.kubectl("delete", "pod", "big")
    until(lambda: not placeholders())


def test_shares_wait_for_the_first_gpu_node_which_loses_its_startup_taint(plane, team):
    taint = "startup-taint.cluster-autoscaler.kubernetes.io/tranche"
    offers = {node: team.get("gpunode", node)["status"] for node in ("node1", "node2")}
    for node, offer in offers.items():
        closed = {**offer["conditions"][0], "status": "False", "reason": "NoCardsChosen"}
        plane.report(node, cards=[], conditions=[closed])
    cluster("kubectl", "taint", "nodes", "--all", f"{taint}:NoSchedule")
    team.apply(quota("q", "50%"))
    team.quota_shows("q", limit="0")
    team.apply(pod("fraction", "25%", node="node2"), pod("second", "4Gi"))
    until(lambda: scheduling(team, "fraction") == "Unschedulable")
    assert scheduling(team, "second") == "SchedulingGated"
    for node, offer in offers.items():
        plane.report(node, **offer)
    assert (team.placed("fraction"), team.placed("second")) == (20480, 4096)
    until(lambda: taint not in json.dumps(team.get("nodes")))


def test_a_node_is_kept_from_scale_down_while_its_pods_fit_no_other_nodes_cards(plane, team):
    theirs, karpenter = (
        "cluster-autoscaler.kubernetes.io/scale-down-disabled",
        "karpenter.sh/do-not-disrupt",
    )

    def marks(node):
        found = plane.read(f"/api/v1/nodes/{node}")["metadata"].get("annotations", {})
        return [key for key in (theirs, karpenter) if found.get(key) == "true"]

    plane.add_node("bought", [24])
    cluster("kubectl", "annotate", "node", "bought", f"{theirs}=true")
    team.apply(*(pod(name, "14Gi", node="node1") for name in "ab"))
    team.placed("a"), team.placed("b")
    # By slices it would fit on node1, which has 20Gi free.
    team.apply(pod("large", "16Gi", node="bought"))
    until(lambda: marks("bought") == marks("node1") == [theirs, karpenter])

    team.kubectl("delete", "pod", "a", "b")
    # The administrator's own annotation stays.
    until(lambda: (marks("node1"), marks("bought")) == ([], [theirs]))


def test_a_node_with_its_clouds_gpu_label_gets_a_resource_that_the_autoscaler_counts(plane, team):
    def offers(node):
        allocatable = plane.read(f"/api/v1/nodes/{node}")["status"]["allocatable"]
        return {name: count for name, count in allocatable.items() if ".com/" in name}

    whole = {"nvidia.com/gpu": "1"}
    status = {"status": {"capacity": whole, "allocatable": whole}}
    plane.call("PATCH", "/api/v1/nodes/node1/status", status)
    cluster("kubectl", "label", "nodes", "--all", "kubernetes.azure.com/accelerator=nvidia")
    until(lambda: offers("node2") == {"microsoft.com/directx": "1"})
    assert offers("node1") == whole


def test_the_size_of_a_suspended_job_cannot_change_behind_kueues_back(team):
    def annotate(name, size):
        patch = {"spec": {"template": {"metadata": {"annotations": ours(gpu_memory=size)}}}}
        return team.kubectl("patch", "job", name, "-p", json.dumps(patch), check=False).stderr

    for name, size in (("sized", "4Gi"), ("plain", None)):
        job = wrapped("Job", pod(name, size))
        job["spec"]["suspend"] = True
        team.apply(job)
        assert "delete the Job and create it again" in annotate(name, "40Gi")
    assert not annotate("sized", "4096Mi")


def test_pods_of_a_kueue_group_have_one_role_only_if_they_have_one_size(team):
    role = "kueue.x-k8s.io/role-hash"
    given = {"a": ("4Gi", "0a1b2c3d"), "b": ("4Gi", "0a1b2c3d"), "c": ("8Gi", "0a1b2c3d")}
    given["named"] = ("4Gi", "worker")
    team.apply(*(pod(name, size, annotations={role: of}) for name, (size, of) in given.items()))
    roles = [team.get("pod", name)["metadata"]["annotations"][role] for name in given]
    assert roles == ["0a1b2c3d-16", "0a1b2c3d-16", "0a1b2c3d-32", "worker"]
