"""The chart on a vendor's Kubernetes, and with values that are mistaken."""

import subprocess

import pytest

from support import ROOT


def template(*flags):
    command = ["helm", "template", ROOT / "charts/tranche", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "version", ["v1.34.1-eks-3cfe0ce", "v1.34.1-gke.1829001", "v1.34.1+k3s1", "v1.34.1+rke2r1"]
)
def test_the_chart_suits_a_vendors_version_and_a_private_cluster(version):
    text = template(f"--kube-version={version}").stdout
    assert '/kube-scheduler:v1.34.1"' in text and "name: webhook, containerPort: 10250" in text


@pytest.mark.parametrize(
    "setting",
    [
        "node.injection=magic",
        "node.reserve=4096",
        "nodes.reserve=1Gi",
        "webhook.port=80",
        "enforcement.evict=null",
        "commonLabels.team=two words",
        "commonLabels.two words=a",
        r"node.podLabels.app\.kubernetes\.io/name=mine",
        "node.affinity.nodeAfinity.x=y",
        "node.updateStrategy.rollingUpdate.maxSurge=1",
        "node.updateStrategy.rollingUpdate.maxUnavailable=0%",
        "operator.updateStrategy.type=Recreate",
        "operator.topologySpreadConstraints[0].topologyKey=zone",
        "node.resources.limits.memory=512",
        "node.resources.limits.memory=512m",
        "operator.resources.limit.cpu=1",
        "pods.tolerations[0].operator=Exists,pods.tolerations[0].value=gpu",
        "networkPolicy.metricsFrom[0].namespaceSelector.matchLabel.a=b",
        "webhook.hostPort=10250",
    ],
)
def test_bad_chart_values_are_refused(setting):
    assert "don't meet the specifications of the schema" in template("--set", setting).stderr


def test_a_rolling_update_that_could_never_start_is_refused():
    prefix = "--set=operator.updateStrategy.rollingUpdate"
    done = template(f"{prefix}.maxSurge=0", f"{prefix}.maxUnavailable=0%")
    assert "cannot both be 0" in done.stderr


@pytest.mark.parametrize(
    ("lifetime", "is_refused"),
    [("19s", True), ("20s", False), ("3650 days", False), ("3651d", True)],
)
def test_a_certificate_lifetime_that_the_operator_would_refuse_is_refused(lifetime, is_refused):
    done = template(f"--set=webhook.certificateLifetime={lifetime}")
    assert ("from 20s to 3650days" in done.stderr) == bool(done.returncode) == is_refused
