"""What `helm template` makes of the chart, with no cluster."""

import re
import subprocess

import pytest
import yaml

from support import CHART

VERSION = "--kube-version=1.34.3"
# What 0.1.0 did not have, and so `helm upgrade --reuse-values` from it leaves out.
NEWER_VALUES = [
    *("commonLabels", "enforcement.driverLimit", "operator.driverUpgrade"),
    *("operator.evictFromFailedCardAfter", "operator.topologySpreadConstraints"),
    *("networkPolicy", "webhook.hostNetwork", "webhook.hostPort", "webhook.hostHealthPort"),
    *(
        f"{component}.{value}"
        for component in ("node", "operator")
        for value in ("affinity", "podLabels", "podAnnotations", "updateStrategy")
    ),
]


def template(*arguments):
    command = ["helm", "template", "t", CHART]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done


def images(*arguments):
    return set(re.findall(r'image: "(.*)"', template(*arguments).stdout))


def test_it_renders_the_same_each_time():
    parts = ["monitoring.serviceMonitors", "monitoring.alerts", "monitoring.dashboard"]
    values = [f"--set={part}.enabled=true" for part in [*parts, "webhook.certManager"]]
    assert template(VERSION, *values).stdout == template(VERSION, *values).stdout


def test_every_image_can_come_from_a_private_registry():
    values = "--set=image.repository=r.example/t,scheduler.image.repository=r.example/s"
    assert {each.split(":")[0] for each in images(VERSION, values)} == {
        "r.example/t",
        "r.example/s",
    }
    text = template(VERSION, "--set=imagePullSecrets[0].name=login").stdout
    assert text.count('imagePullSecrets: [{"name":"login"}]') == 2
    assert text.count("serviceAccountName:") == 2


def test_with_no_version_given_the_scheduler_is_the_oldest_supported():
    assert any(image.startswith("registry.k8s.io/kube-scheduler:v1.34.") for image in images())
    assert "Pass --kube-version" in template().stdout
    assert "Pass --kube-version" not in template(VERSION).stdout


@pytest.mark.parametrize(
    ("argument", "tag"),
    [
        ("--kube-version=1.34", "v1.34.0"),
        ("--kube-version=v1.35.0", "v1.35.0"),
        ("--kube-version=v1.34.2-eks-abc", "v1.34.2"),
        ("--set=scheduler.image.tag=v1.34.1", "v1.34.1"),
    ],
)
def test_it_takes_the_version_that_it_is_given(argument, tag):
    assert f"registry.k8s.io/kube-scheduler:{tag}" in images(argument)


def test_without_the_newer_values_it_has_their_defaults():
    older = template(VERSION, *(f"--set={value}=null" for value in NEWER_VALUES)).stdout
    default = "            - --evict-from-failed-card-after=6m\n"
    assert older == template(VERSION).stdout.replace(default, "")
    assert "--driver-upgrade-" not in older


def objects(kind, *arguments):
    found = yaml.safe_load_all(template(VERSION, *arguments).stdout)
    return [each for each in found if each and each["kind"] == kind]


def test_a_node_selector_keeps_a_large_number_and_a_boolean_as_text(tmp_path):
    (tmp_path / "values.yaml").write_text("node: {nodeSelector: {rack: 20260101, spot: false}}")
    (agents,) = objects("DaemonSet", f"--values={tmp_path}/values.yaml")
    selector = agents["spec"]["template"]["spec"]["nodeSelector"]
    assert (selector["rack"], selector["spot"]) == ("20260101", "false")


def test_the_network_policy_leaves_only_the_webhook_open_to_all():
    values = ["--namespace=own", "--set=networkPolicy.metricsNamespaces={watch}"]
    values += ["--set=networkPolicy.metricsFrom[0].ipBlock.cidr=10.0.0.0/24,webhook.port=9443"]
    (policy,) = objects("NetworkPolicy", *values)
    webhook, metrics = policy["spec"]["ingress"]
    assert webhook == {"ports": [{"port": 9443}]} and metrics["ports"] == [{"port": 8080}]
    namespaces, addresses = metrics["from"]
    assert namespaces["namespaceSelector"]["matchExpressions"][0]["values"] == ["watch", "own"]
    assert addresses == {"ipBlock": {"cidr": "10.0.0.0/24"}}
    for workload in objects("Deployment") + objects("DaemonSet"):
        labels = workload["spec"]["template"]["metadata"]["labels"]
        assert policy["spec"]["podSelector"]["matchLabels"].items() <= labels.items()
    assert not objects("NetworkPolicy", "--set=networkPolicy.enabled=false")
