"""An object that is broken or missing harms only itself."""

import contextlib
import json

import pytest

from harness.api import Refused
from harness.cluster import labelled, pod, quota
from support import until

ADMISSION = "admissionregistration.k8s.io/v1"


@contextlib.contextmanager
def frozen(team, resources):
    """An administrator's policy under which a pod with the label `frozen` cannot be changed."""
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"]}
    matches = {
        "resourceRules": [{**rule, "resources": resources}],
        "objectSelector": {"matchLabels": {"frozen": "yes"}},
    }
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": matches,
            "validations": [{"expression": "false", "message": "it is frozen"}],
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": "frozen", "validationActions": ["Deny"]},
    }
    try:
        for kind, spec in specs.items():
            metadata = {"name": "frozen"}
            team.apply({"apiVersion": ADMISSION, "kind": kind, "metadata": metadata, "spec": spec})
        change = ["annotate", "--dry-run=server", "pod", "bad", "a=b"]
        until(lambda: "frozen" in team.kubectl(*change, check=False).stderr)
        yield
    finally:
        team.kubectl("delete", ",".join(specs), "frozen")


@pytest.mark.parametrize("resources", [["pods"], ["pods", "pods/status"]], ids=["spec", "all"])
def test_a_new_leader_places_pods_beside_one_that_cannot_be_changed(plane, team, resources):
    team.apply(labelled(pod("bad", "1Gi", node="nowhere"), frozen="yes"))
    until(lambda: team.condition("bad", "PodScheduled"))
    with frozen(team, resources):
        plane.restart_operator()
        team.apply(pod("good", "1Gi"))
        assert team.placed("good") == 1024
        if "pods/status" in resources:
            assert "it is frozen" in team.event("bad", "cannot update the pod")


def test_a_new_leader_places_pods_beside_one_whose_annotations_are_full(plane, team):
    team.apply(pod("bad", "1Gi", node="nowhere"))
    until(lambda: team.condition("bad", "PodScheduled"))
    taken = sum(map(len, sum(team.get("pod", "bad")["metadata"]["annotations"].items(), ())))
    filler = {"x": "x" * ((256 << 10) - taken - 1)}
    plane.call("PATCH", f"{team.path}/pods/bad", {"metadata": {"annotations": filler}})
    plane.restart_operator()
    assert team.condition("bad", "tranche.dev/touched")
    team.apply(pod("good", "1Gi"))
    assert team.placed("good") == 1024


def test_a_node_whose_report_cannot_be_read_is_the_only_one_left_unused(plane, team):
    use = {"namespace": "n", "name": "p", "uid": "p", "revision": 1 << 32, "grants": []}
    plane.report("node2", pods=[use])
    plane.restart_operator()
    team.apply(pod("out", "1Gi", node="node2"), pod("good", "1Gi", node="node1"))
    assert team.placed("good") == 1024
    team.event("out", "node(s) refused")
    plane.report("node2", pods=[])
    assert team.placed("out") == 1024


def test_a_pod_with_a_time_out_of_range_keeps_its_booking(plane, team):
    team.apply(pod("odd", "50Gi"))
    team.placed("odd")
    entry = team.get("pod", "odd")["metadata"]["managedFields"][0]
    late = [{**entry, "time": "9999-12-31T23:59:59Z"}]
    patch = {"metadata": {"managedFields": late}}
    assert "9999-12-31" in plane.call("PATCH", f"{team.path}/pods/odd", patch)
    plane.restart_operator()
    team.apply(pod("large", "50Gi"), pod("good", "30Gi"))
    assert team.placed("good") == 30 << 10
    assert "large" not in team.staying()


def test_an_operator_starts_without_the_quotas_crd_and_notices_its_return(plane, team):
    try:
        team.kubectl("delete", "crd", "gpumemoryquotas.tranche.dev")
        plane.restart_operator()
        team.apply(pod("p", "1Gi"))
        assert team.placed("p") == 1024
    finally:
        plane.helm_upgrade()
    until(lambda: team.apply(quota("q", "4Gi"), check=False).returncode == 0)
    team.quota_shows("q", booked="1Gi")


def test_a_deleted_secret_comes_back_as_it_was(plane, kubernetes):
    def read():
        with contextlib.suppress(Refused):
            secret = plane.read(f"{kubernetes.path}/secrets/tranche")
            return json.dumps(
                [secret["data"], *map(secret["metadata"].get, ("labels", "annotations"))]
            )

    before = read()
    kubernetes.kubectl("delete", "secret", "tranche")
    assert until(read) == before
    plane.helm_upgrade()
    plane.restart_operator()
    assert read() == before
