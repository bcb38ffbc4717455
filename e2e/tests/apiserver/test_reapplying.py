"""Applying a manifest again, after admission has changed what it made."""

import json

import pytest

from harness.cluster import container, pod, quota, wrapped
from support import until

ALL_CARDS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}
OWN_TOLERATION = {"key": "own", "operator": "Exists"}
HAMI = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 1024}


@pytest.fixture(scope="module", autouse=True)
def every_rewrite(control_plane):
    peers = (f"peers.{name}=true" for name in ("hami", "kai", "volcano", "aliyun"))
    values = ["autoscaler.enabled=true", "jobs.writeSlices=true", "pods.allocator=shared"]
    with control_plane.settings(*peers, *values):
        yield


@pytest.fixture(params=["false", "true"], ids=["client-side", "server-side"])
def apply(request, team):
    def run(*objects, check=True):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        side = f"--server-side={request.param}"
        return team.kubectl("apply", side, "-f", "-", stdin=text, check=check)

    return run


def limited(name, limits, **options):
    return pod(name, containers=[container(resources={"limits": limits})], **options)


def rewritten():
    """A pod for each thing that admission changes."""
    variables = [{"name": "A", "value": "a"}, ALL_CARDS, {"name": "B", "value": "$(A)"}]
    from_field = {
        "name": ALL_CARDS["name"],
        "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}},
    }
    imported = container(env=[from_field], envFrom=[{"configMapRef": {"name": "settings"}}])
    mounts = [
        {"name": "tracer", "mountPath": "/etc/ld.so.preload", "subPath": "list"},
        {"name": "tracer", "mountPath": "/opt/tracer"},
    ]
    traced = {
        "containers": [container(volumeMounts=mounts)],
        "volumes": [{"name": "tracer", "emptyDir": {}}],
    }
    terms = [{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return [
        pod("toleration", "1Gi", tolerations=[OWN_TOLERATION]),
        pod("scheduler", "1Gi", schedulerName="default-scheduler"),
        pod("hub", "1Gi", schedulerName="hub-user-scheduler"),
        pod(
            "variables",
            "1Gi",
            containers=[container(name, env=variables) for name in ("app", "log")],
        ),
        pod(
            "imported",
            "1Gi",
            containers=[imported],
            initContainers=[container("i", env=[from_field])],
        ),
        pod("traced", "1Gi", **traced),
        pod("named", "1Gi", nodeName="node2"),
        pod("affinity", "1Gi", nodeName="node2", affinity={"nodeAffinity": required}),
        pod("default", "default"),
        pod("copy", "1Gi", annotations={"tranche.dev/placement": '{"version": 1, "pools": []}'}),
        limited("slices", {"tranche.dev/slices": 1, "cpu": "100m"}, share="1Gi"),
        limited("hami", {**HAMI, "cpu": "100m"}, schedulerName="hami-scheduler"),
        limited("two-cards", {**HAMI, "nvidia.com/gpu": 2}),
        limited("volcano", {"volcano.sh/vgpu-memory": 1024}, schedulerName="volcano"),
        limited("aliyun", {"aliyun.com/gpu-mem": 1}),
        pod("kai", annotations={"gpu-memory": "1024"}, schedulerName="kai-scheduler"),
    ]


def state(pod):
    annotations = pod["metadata"]["annotations"].items()
    ours = {key: text for key, text in annotations if "tranche" in key and "touched" not in key}
    return pod["spec"], ours


@pytest.mark.parametrize("limit", ["100%", 0], ids=["running", "gated"])
def test_a_second_apply_changes_nothing(team, apply, limit):
    team.apply(quota("q", limit, perPod={"default": "1Gi"}))
    team.quota_shows("q", booked="0")
    apply(*rewritten())
    if limit:
        until(lambda: len(team.staying()) == len(rewritten()))
    before = {name: state(each) for name, each in team.pods().items()}
    assert all(("schedulingGates" in spec) == (not limit) for spec, _ in before.values())
    for _ in range(2):
        assert "toleration" not in apply(*rewritten()).stderr
        assert {name: state(each) for name, each in team.pods().items()} == before


def test_a_copy_of_a_gated_pod_is_not_gated_again(team, apply):
    copy = pod("p", "1Gi", schedulingGates=[{"name": "tranche.dev/quota"}])
    apply(copy)
    team.placed("p")
    apply(copy)


def test_a_job_whose_slices_were_written_can_be_applied_again(team, apply):
    team.apply(quota("q", perPod={"default": "1Gi"}))
    jobs = [wrapped("Job", each) for each in rewritten() if each["metadata"]["name"] != "copy"]
    for job in jobs:
        job["spec"]["suspend"] = True
    apply(*jobs)
    before = [each["spec"] for each in team.get("jobs")["items"]]
    apply(*jobs)
    assert [each["spec"] for each in team.get("jobs")["items"]] == before


def test_a_new_size_in_a_manifest_resizes_its_pod(team, apply):
    def manifests(mib):
        return [
            pod("ours", f"{mib}Mi", tolerations=[OWN_TOLERATION]),
            limited("hami", {**HAMI, "nvidia.com/gpumem": mib}),
            pod("kai", annotations={"gpu-memory": str(mib)}),
        ]

    for mib in (1024, 3000):
        apply(*manifests(mib))
        until(lambda: [team.placed(name) for name in ("ours", "hami", "kai")] == [mib] * 3)  # noqa: B023
    too_small = apply(limited("hami", {**HAMI, "nvidia.com/gpumem": 100}), check=False)
    assert "below the smallest share" in too_small.stderr


def test_what_cannot_change_is_never_dropped_in_silence(team, apply):
    def with_variable(name, value):
        env = [ALL_CARDS, {"name": name, "value": value}]
        return pod(name.lower().replace("_", "-"), "1Gi", containers=[container(env=env)])

    variables = ["A", "GPU_PORTION", "ALIYUN_COM_GPU_MEM_CONTAINER"]
    changes = [
        *((with_variable(name, "1"), with_variable(name, "2")) for name in variables),
        (limited("cpu", {**HAMI, "cpu": 1}), limited("cpu", {**HAMI, "cpu": 2})),
        (limited("cards", HAMI), limited("cards", {**HAMI, "nvidia.com/gpu": 2})),
        (
            limited("slices", {"tranche.dev/slices": 4}),
            limited("slices", {"tranche.dev/slices": 8}),
        ),
        (pod("scheduler", "1Gi"), pod("scheduler", "1Gi", schedulerName="other")),
        (pod("node", "1Gi", nodeName="node1"), pod("node", "1Gi", nodeName="node2")),
    ]
    apply(*(first for first, _ in changes))
    for _, second in changes:
        said = apply(second, check=False).stderr
        assert "may not change fields" in said or "cannot be changed once the pod exists" in said

    two_cards = {**HAMI, "nvidia.com/gpu": 2}
    apply(limited("p", two_cards, tolerations=[OWN_TOLERATION]))
    said = apply(limited("p", HAMI, tolerations=[{"key": "new", "operator": "Exists"}])).stderr
    assert '"key":"own","operator":"Exists"} stays' in said and "nvidia.com/gpu is ignored" in said
    assert team.get("pod", "p")["spec"]["tolerations"][-1]["key"] == "new"
