"""What `kubectl apply` accepts, refuses and warns of."""

import json

import pytest

from harness.cluster import SIZE, cluster, container, placement, pod, quota, wrapped
from support import GIB, ROOT, until

PLACEMENT = "tranche.dev/placement"

MISTAKES = [
    ({SIZE: "4096"}, "has no unit; write 4096Mi"),
    ({SIZE: "512m"}, "thousandths of a byte to Kubernetes; write 512Mi"),
    ({SIZE: "0"}, "no memory at all; write"),
    ({SIZE: "-1Gi"}, "is negative; write"),
    ({SIZE: "150%"}, "more than the whole; write 100% or less"),
    ({SIZE: "99999999999999999999Gi"}, "too large; write"),
    ({SIZE: "100Mi"}, "below the smallest share; write 256Mi"),
    ({SIZE: "0.1%"}, "below the smallest share; write 256Mi"),
    ({SIZE: "4Gi", "tranche.dev/containers": "ap"}, 'no container "ap"; write one of: app'),
    ({"gpu-memory.tranche.dev/ap": "4Gi"}, 'no container "ap"; write one of: app'),
    ({SIZE: "4Gi", "tranche.dev/gpus": "two"}, "write one from 1 to 16"),
    ({"tranche.dev/gpu-memroy": "4Gi"}, f"; write {SIZE}"),
    ({"tranche.io/gpu-memory": "4Gi"}, f"; write {SIZE}"),
]


KINDS = ["Pod", "Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob"]


@pytest.mark.parametrize("kind", KINDS)
def test_mistakes_are_refused_with_what_to_write(team, kind):
    for annotations, advice in MISTAKES:
        assert advice in team.refusal(wrapped(kind, pod("p", annotations=annotations)))
    assert team.apply(wrapped(kind, pod("p", "4Gi")), dry_run=True).stderr == ""
    warning = team.apply(wrapped(kind, pod("p", "600Mi")), dry_run=True).stderr
    assert "Warning" in warning and "a CUDA context takes" in warning


def test_a_share_in_the_wrong_place_is_refused(team):
    for kind in KINDS[1:]:
        workload = wrapped(kind, pod("p"))
        workload["metadata"]["annotations"] = {SIZE: "4Gi"}
        assert "template.metadata.annotations" in team.refusal(workload)
    labelled = pod("p")
    labelled["metadata"]["labels"] = {SIZE: "4Gi"}
    assert "write it under annotations" in team.refusal(labelled)
    resource = container(resources={"limits": {SIZE: "4Gi"}})
    assert "write the pod annotation" in team.refusal(pod("p", containers=[resource]))


def test_what_could_not_run_limited_is_refused(team):
    privileged = container(securityContext={"privileged": True})
    assert "remove privileged" in team.refusal(pod("p", "4Gi", containers=[privileged]))
    assert "remove schedulerName" in team.refusal(pod("p", "4Gi", schedulerName="other"))


def test_spellings_of_one_share_give_one_limit(team):
    expected = {
        **dict.fromkeys(["4Gi", "4GiB", "4 gi", "4096Mi"], 4 * GIB),
        **dict.fromkeys(["4G", "4GB"], 4 * 10**9),
        **dict.fromkeys(["25%", "25 %", "0.25"], 6 * GIB),
    }
    team.apply(*(pod(f"p{i}", share, node="node1") for i, share in enumerate(expected)))
    for i, limit in enumerate(expected.values()):
        assert team.held(f"p{i}")[1] == limit >> 20
        assert placement(team.get("pod", f"p{i}"))["app"][1] == limit


def test_quotas_take_the_same_spellings(team):
    expected = {"4 gi": "4Gi", "4GB": "4G", "25 %": "32Gi", "0.25": "32Gi", 0.5: "64Gi", 0: "0"}
    team.apply(*(quota(f"q{i}", limit) for i, limit in enumerate(expected)))

    def limits():
        return [each.get("status", {}).get("limit") for each in team.get("gmq")["items"]]

    until(lambda: limits() == list(expected.values()))
    for limit, advice in [(4096, "write 4096Mi"), ("150%", "100% or less"), ("-1Gi", "negative")]:
        assert advice in team.refusal(quota("bad", limit))


def test_only_the_operator_writes_a_placement(team):
    forged = json.dumps({"version": 1, "pools": []})
    team.apply(pod("copy", "1Gi", annotations={PLACEMENT: forged}), pod("waiting", "100Gi"))
    assert team.held("copy") == (1, 1024)
    patch = json.dumps({"metadata": {"annotations": {PLACEMENT: forged}}})
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": "waiting", "annotations": {PLACEMENT: forged}},
        "target": {"name": "node1"},
    }
    api = f"/api/v1/namespaces/{team.name}"
    for attempt in [
        ["patch", "pod", "copy", "-p", patch],
        ["patch", "pod", "copy", "--subresource=status", "-p", patch],
        ["annotate", "pod", "copy", f"{PLACEMENT}-"],
        ["create", "--raw", f"{api}/bindings", "-f", "-"],
        ["create", "--raw", f"{api}/pods/waiting/binding", "-f", "-"],
    ]:
        done = team.kubectl(*attempt, stdin=json.dumps(binding), check=False)
        assert "written by Tranche alone" in done.stderr
    unchecked = json.dumps({"metadata": {"annotations": {SIZE: "9Gi"}}})
    for attempt in [
        ["annotate", "pod", "copy", "tranche.dev/gpus=2"],
        ["patch", "pod", "copy", "--subresource=status", "-p", unchecked],
    ]:
        assert "cannot be changed once the pod exists" in team.kubectl(*attempt, check=False).stderr
    team.kubectl("annotate", "pod", "copy", "note=fine")


def test_a_pod_that_someone_else_binds_does_not_start(team):
    team.apply(quota("none", 0))
    until(lambda: "status" in team.get("gmq", "none"))
    team.apply(pod("p", "1Gi"))
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "p"}}
    team.kubectl("create", "-f", "-", stdin=json.dumps({**binding, "target": {"name": "node1"}}))
    team.event("p", "not placed by Tranche's scheduler")
    assert team.phase("p") == "Pending"


@pytest.mark.parametrize(
    "setting",
    [
        "node.injection=magic",
        "node.reserve=4096",
        "nodes.reserve=1Gi",
        "webhook.port=80",
        "enforcement.evict=null",
    ],
)
def test_bad_chart_values_are_refused(kubernetes, setting):
    done = cluster("helm", "template", ROOT / "charts/tranche", "--set", setting, check=False)
    assert "don't meet the specifications of the schema" in done.stderr
