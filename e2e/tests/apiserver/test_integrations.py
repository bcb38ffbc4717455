"""Managed clusters, injectors, JupyterHub and the examples. Other projects are imitated."""

import base64
import os
import re
import sys
from pathlib import Path

import pytest

from harness.cluster import IMAGE, booked, container, placement, pod, pools, running_on
from support import ROOT, until


def test_the_scheduler_that_gke_sets_is_replaced(team):
    team.apply(pod("p", "4Gi", schedulerName="gke.io/optimize-utilization-scheduler"))
    assert team.placed("p") == 4096


@pytest.fixture
def inject(team):
    """Registers the injector for the team. Webhooks are called in the order of their names."""
    state = Path(os.environ["CLUSTER_DIR"])
    names = []

    def register(name, path, reinvocation="Never"):
        authority = base64.b64encode((state / "ca.crt").read_bytes()).decode()
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
        webhook = {
            "name": "injector.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "reinvocationPolicy": reinvocation,
            "clientConfig": {"url": f"https://10.200.0.1:8443/{path}", "caBundle": authority},
            "rules": [{**rule, "resources": ["pods"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": team.name}},
        }
        kind = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": name}}
        team.apply({**kind, "kind": "MutatingWebhookConfiguration", "webhooks": [webhook]})
        names.append(name)

    with running_on("control", sys.executable, ROOT / "e2e/harness/injector.py", state, IMAGE):
        yield register
        team.kubectl("delete", "mutatingwebhookconfigurations", *names)


@pytest.mark.parametrize("injector", ["istio", "zipkin"])
def test_the_share_goes_to_the_application_whichever_webhook_is_first(team, inject, injector):
    inject(injector, "sidecar")
    trial = ["run", "trial", f"--image={IMAGE}", "--dry-run=server", "-o=json"]
    until(lambda: "istio-proxy" in team.kubectl(*trial, check=False).stdout)
    team.apply(pod("p", "4Gi"))
    assert team.placed("p") == 4096 and list(placement(team.get("pod", "p"))) == ["app"]
    proxy = team.get("pod", "p")["spec"]["containers"][0]
    assert proxy["env"] == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]


def test_a_share_that_is_added_too_late_is_refused(team, inject):
    inject("zipkin", "share")
    plain = pod("p", annotations={"note": "x"})
    until(lambda: "sorts before tranche" in team.apply(plain, dry_run=True, check=False).stderr)


def traced(name, share=None):
    return pod(name, share, volumes=[{"name": "tracer", "emptyDir": {}}])


@pytest.mark.parametrize(
    ("injector", "reinvocation"), [("datadog", "IfNeeded"), ("zipkin", "Never")]
)
def test_a_tracers_preload_file_is_moved_to_where_the_node_reads_it(
    team, inject, injector, reinvocation
):
    inject(injector, "tracer", reinvocation)
    trial = ["run", "trial", f"--image={IMAGE}", "--dry-run=server"]
    until(lambda: 'Not found: "tracer"' in team.kubectl(*trial, check=False).stderr)
    team.apply(traced("p", "4Gi"))
    mounts = team.get("pod", "p")["spec"]["containers"][0]["volumeMounts"]
    moved = {"name": "tracer", "mountPath": "/etc/ld.so.preload.pod", "subPath": "list"}
    assert [each for each in mounts if each["name"] == "tracer"] == [moved]
    assert team.placed("p") == 4096


def test_a_preload_file_that_is_mounted_too_late_is_refused(team, inject):
    inject("zipkin", "tracer", "IfNeeded")
    late = traced("p", "4Gi")
    until(lambda: "sorts before tranche" in team.apply(late, dry_run=True, check=False).stderr)


def test_an_argo_workflows_step_gets_the_share(team):
    wait, init = container("wait", command=["sleep", "999"]), container("init", command=["true"])
    team.apply(pod("p", "4Gi", containers=[wait, container("main")], initContainers=[init]))
    assert team.placed("p", "main") == 4096 and list(placement(team.get("pod", "p"))) == ["main"]


def test_each_jupyterhub_profile_is_placed(team):
    values = (ROOT / "examples/jupyterhub/values.yaml").read_text()
    shares = re.findall(r"tranche.dev/gpu-memory: (\S+)}", values)
    blocker = container(
        "block-cloud-metadata", command=["true"], securityContext={"privileged": True}
    )
    hub = {"schedulerName": "hub-user-scheduler", "initContainers": [blocker], "node": "node1"}
    team.apply(
        *(
            pod(f"user{i}", share, containers=[container("notebook")], **hub)
            for i, share in enumerate(shares)
        )
    )
    assert [team.placed(f"user{i}", "notebook") for i in range(len(shares))] == [4096, 6144, 24576]


def test_a_resource_quota_counts_the_slices_of_pods(team):
    team.kubectl("create", "quota", "q", "--hard=requests.tranche.dev/slices=24")
    until(lambda: team.get("quota", "q")["status"].get("used"))
    team.apply(pod("two", "2Gi", annotations={"tranche.dev/gpus": "2"}))
    assert "exceeded quota" in team.refusal(pod("more", "3Gi"))


def test_no_resize_gets_round_a_resource_quota(team):
    def refusal(name, size):
        return team.resize(name, size, check=False).stderr

    team.kubectl("create", "quota", "q", "--hard=requests.tranche.dev/slices=32")
    until(lambda: team.get("quota", "q")["status"].get("used"))
    team.apply(pod("a", "256Mi"), pod("b", "1Gi"))
    team.placed("a")
    team.placed("b")
    said = refusal("a", "80Gi")
    assert "ResourceQuota q leaves it 7Gi of 8Gi" in said and "slices raised to 324" in said

    team.resize("a", "6Gi")
    until(lambda: team.placed("a") == 6144)
    assert "leaves it 2Gi of 8Gi" in refusal("b", "3Gi")
    assert "leaves it 1Gi of 8Gi" in team.refusal(pod("c", "2Gi"))
    team.resize("a", "5Gi")
    team.apply(pod("c", "2Gi"))

    lower = '{"spec": {"hard": {"requests.tranche.dev/slices": "1"}}}'
    team.kubectl("patch", "quota", "q", "-p", lower)
    team.resize("a", "4Gi")


# How many pods, cards and pools each has.
EXAMPLES = {
    "allocator": (1, 1, 1),
    "containers": (1, 1, 2),
    "ddp": (2, 2, 2),
    "elastic": (6, 3, 6),
    "model-servers": (3, 3, 3),
    "pod": (1, 1, 1),
}


@pytest.mark.parametrize("example", sorted(path.stem for path in ROOT.glob("examples/*.yaml")))
def test_an_example_does_as_it_says(team, example):
    text = (ROOT / f"examples/{example}.yaml").read_text()
    team.kubectl("apply", "-f", "-", stdin=re.sub(r"image: [^\s,]+", f"image: {IMAGE}", text))
    if example == "team":
        team.join("vision")
        team.quota_shows("vision", "cgmq", limit="64Gi", guaranteed="20Gi", namespaces=1)
        return
    if example == "quota":
        team.quota_shows("team", limit="64Gi", guaranteed="40Gi")
        assert "40Gi" in team.refusal(pod("large", "41Gi"))
        return
    until(lambda: len(team.staying()) == EXAMPLES[example][0])
    pods = team.pods().values()
    pool_count = sum(len(pools(each)) for each in pods)
    assert (len(pods), len(booked(pods)), pool_count) == EXAMPLES[example]
