"""Managed clusters, injectors, JupyterHub and the examples. Other projects are imitated."""

import base64
import os
import re
import sys
from pathlib import Path

import pytest

from harness.cluster import IMAGE, booked, cluster, container, placement, pod, pools, running_on
from support import ROOT, until


@pytest.mark.parametrize(
    "version", ["v1.34.1-eks-3cfe0ce", "v1.34.1-gke.1829001", "v1.34.1+k3s1", "v1.34.1+rke2r1"]
)
def test_the_chart_suits_a_vendors_version_and_a_private_cluster(kubernetes, version):
    text = cluster("helm", "template", ROOT / "charts/tranche", f"--kube-version={version}").stdout
    assert '/kube-scheduler:v1.34.1"' in text and "name: webhook, containerPort: 10250" in text


@pytest.mark.parametrize("taint", ["nvidia.com/gpu=present:NoSchedule", "sku=gpu:NoSchedule"])
def test_tainted_gpu_nodes_are_tolerated(kubernetes, team, taint):
    cluster("kubectl", "taint", "node", "node2", taint)
    try:
        team.apply(pod("p", "40Gi"))
        assert team.held("p") == (1, 40960)
        agents = kubernetes.get("daemonset", "tranche-node")["status"]
        assert (agents["desiredNumberScheduled"], agents["numberMisscheduled"]) == (2, 0)
    finally:
        cluster("kubectl", "taint", "node", "node2", f"{taint}-")


@pytest.fixture
def inject(team):
    """Registers the injector for the team. Webhooks are called in the order of their names."""
    state, names = Path(os.environ["CLUSTER_DIR"]), []

    def register(name, path):
        authority = base64.b64encode((state / "ca.crt").read_bytes()).decode()
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
        webhook = {
            "name": "injector.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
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
    assert team.held("p") == (1, 4096) and list(placement(team.get("pod", "p"))) == ["app"]
    proxy = team.get("pod", "p")["spec"]["containers"][0]
    assert proxy["env"] == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]


def test_a_share_that_is_added_too_late_is_refused(team, inject):
    inject("zipkin", "share")
    plain = pod("p", annotations={"note": "x"})
    until(lambda: "sorts before tranche" in team.apply(plain, dry_run=True, check=False).stderr)


def test_an_argo_workflows_step_gets_the_share(team):
    wait, init = container("wait", command=["sleep", "999"]), container("init", command=["true"])
    team.apply(pod("p", "4Gi", containers=[wait, container("main")], initContainers=[init]))
    assert team.held("p", "main") == (1, 4096) and list(placement(team.get("pod", "p"))) == ["main"]


def test_each_jupyterhub_profile_runs(team):
    values = (ROOT / "examples/jupyterhub/values.yaml").read_text()
    shares = re.findall(r"tranche.dev/gpu-memory: (\S+)}", values)
    blocker = container(
        "block-cloud-metadata", command=["true"], securityContext={"privileged": True}
    )
    hub = {"schedulerName": "hub-user-scheduler", "initContainers": [blocker], "node": "node1"}
    team.apply(
        *(
            pod(f"user{i}", it, containers=[container("notebook")], **hub)
            for i, it in enumerate(shares)
        )
    )
    assert [team.held(f"user{i}", "notebook")[1] for i in range(len(shares))] == [4096, 6144, 24576]


def test_a_resource_quota_counts_the_slices_of_pods(team):
    team.kubectl("create", "quota", "q", "--hard=requests.tranche.dev/slices=24")
    until(lambda: team.get("quota", "q")["status"].get("used"))
    team.apply(pod("two", "2Gi", annotations={"tranche.dev/gpus": "2"}))
    assert "exceeded quota" in team.refusal(pod("more", "3Gi"))


# How many pods, cards and pools each has.
EXAMPLES = {
    "allocator": (1, 1, 1),
    "containers": (1, 1, 2),
    "ddp": (2, 2, 2),
    "model-servers": (3, 1, 3),
    "pod": (1, 1, 1),
}


@pytest.mark.parametrize("example", sorted(it.stem for it in ROOT.glob("examples/*.yaml")))
def test_an_example_does_as_it_says(team, example):
    text = (ROOT / f"examples/{example}.yaml").read_text()
    team.kubectl("apply", "-f", "-", stdin=re.sub(r"image: [^\s,]+", f"image: {IMAGE}", text))
    if example == "quota":
        team.quota_shows("team", limit="64Gi", guaranteed="40Gi")
        assert "40Gi" in team.refusal(pod("large", "41Gi"))
        return
    until(lambda: len(team.staying()) == EXAMPLES[example][0])
    pods = team.pods().values()
    assert (len(pods), len(booked(pods)), sum(len(pools(it)) for it in pods)) == EXAMPLES[example]
