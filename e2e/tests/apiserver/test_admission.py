"""What `kubectl apply` accepts, refuses and warns of."""

import json
import re
import shlex

import pytest

from harness.cluster import LIMIT, PARK_AFTER, SIZE, container, placement, pod, quota, wrapped
from support import GIB, until

PLACEMENT = "tranche.dev/placement"
VISIBLE = "NVIDIA_VISIBLE_DEVICES"
NO_CARDS = [{"name": VISIBLE, "value": "void"}]

MISTAKES = [
    ({SIZE: "4096"}, "has no unit; write 4096Mi"),
    ({SIZE: "2147483648"}, "has no unit; write 2Gi if you mean bytes"),
    ({SIZE: "1"}, "write 1Gi for an amount or 100%"),
    ({SIZE: "512m"}, "thousandths of a byte to Kubernetes; write 512Mi"),
    ({SIZE: "0"}, "no memory at all; write"),
    ({SIZE: "-1Gi"}, "is negative; write"),
    ({SIZE: "150%"}, "more than the whole; write 100% or less"),
    ({SIZE: "99999999999999999999Gi"}, "too large; write"),
    ({SIZE: "100Mi"}, "below the smallest share; write 256Mi"),
    ({SIZE: "0.1%"}, "below the smallest share; write 256Mi"),
    ({SIZE: "4Gi", "tranche.dev/containers": "ap"}, 'no container "ap"; write one of: app'),
    ({"gpu-memory.tranche.dev/ap": "4Gi"}, 'no container "ap"; write one of: app'),
    ({SIZE: "4Gi", "tranche.dev/gpus": "two"}, "write a whole number from 1 to 16"),
    ({"tranche.dev/gpu-memroy": "4Gi"}, f"; write {SIZE}"),
    ({"tranche.io/gpu-memory": "4Gi"}, f"; write {SIZE}"),
    ({"tranch.dev/gpu-memory": "4Gi"}, f"; write {SIZE}"),
    ({"gpu-memory.trnche.dev/app": "4Gi"}, "; write gpu-memory.tranche.dev/app"),
    ({SIZE: "4Gi", LIMIT: "2Gi"}, "less than the share of 4Gi; write 4Gi or more"),
    ({SIZE: "0", LIMIT: "0.1%"}, f"{LIMIT}: 0.1% of the largest card"),
    ({LIMIT: "2Gi"}, f"needs a share; add {SIZE}"),
    ({SIZE: "0", LIMIT: "2Gi", PARK_AFTER: "10"}, "has no unit; write 10s or 10m"),
    ({SIZE: "1Gi", PARK_AFTER: "10m"}, f"needs a limit; add {LIMIT}"),
    ({SIZE: "4Gi", "tranche.dev/gpu-cores": "30"}, "write tranche.dev/compute-weight or"),
    ({SIZE: "4Gi", "tranche.dev/compute-weight": "30%"}, "write a whole number from 1 to 100"),
    ({SIZE: "4Gi", "tranche.dev/compute-limit": "1"}, "write 100% or 1%"),
    ({SIZE: "4Gi", "tranche.dev/compute-class": "fast"}, "write latency or default"),
    ({"tranche.dev/compute-weight": "30"}, f"needs a share of a GPU; add {SIZE}"),
]


KINDS = ["Pod", "Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob"]


@pytest.mark.parametrize("kind", KINDS)
def test_mistakes_are_refused_with_what_to_write(team, kind):
    mistaken = [pod(f"p{i}", annotations=each) for i, (each, _) in enumerate(MISTAKES)]
    refusals = team.refusal(*(wrapped(kind, each) for each in mistaken)).split("Error from server")
    for refusal, (_, advice) in zip(refusals[1:], MISTAKES, strict=True):
        assert advice in refusal
    assert team.apply(wrapped(kind, pod("p", "4Gi")), dry_run=True).stderr == ""
    warning = team.apply(wrapped(kind, pod("p", "600Mi")), dry_run=True).stderr
    assert "Warning" in warning and "a CUDA context takes" in warning


def test_any_one_typo_in_the_domain_is_refused(team):
    domain, typos = "tranche.dev", set()
    for i in range(len(domain)):
        head, letter, tail = domain[:i], domain[i], domain[i + 1 :]
        typos |= {head + tail, f"{head}x{tail}", f"{head}x{letter}{tail}"}
        typos.add(head + tail[:1] + letter + tail[1:])
    mistyped = [
        pod(f"p{i}", annotations={f"{typo}/gpu-memory": "4Gi"})
        for i, typo in enumerate(typos - {domain})
    ]
    assert team.refusal(*mistyped).count(f"; write {SIZE}") == len(mistyped)

    beside = pod("p", "4Gi", annotations={"tranch.dev/policy": "spread"})
    assert "; write tranche.dev/policy" in team.apply(beside, dry_run=True).stderr
    foreign = pod("p", annotations={"google.dev/gpu-memory": "1", "volcano.sh/gpu-memory": "1"})
    assert team.apply(foreign, dry_run=True).stderr == ""


def test_annotations_must_leave_room_for_the_placement(team):
    def create(kind, size):
        large = wrapped(kind, pod("p", "4Gi", annotations={"note": "x" * size}))
        return team.kubectl("create", "-f", "-", stdin=json.dumps(large), check=False)

    for kind in ("Deployment", "Pod"):
        assert f"to leave room for {PLACEMENT}; shorten them" in create(kind, 262_000).stderr
    assert create("Pod", 261_000).returncode == 0 and team.placed("p") == 4096
    team.kubectl("label", "pod", "p", "can=change")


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


def command_in(warning):
    kubectl, *arguments = shlex.split(re.search(r"run: (.*)", warning)[1])
    assert kubectl == "kubectl"
    return arguments


@pytest.mark.parametrize("key", [SIZE, "gpu-memory.tranche.dev/app"])
@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet", "CronJob"])
def test_annotating_a_workload_warns_with_the_command_that_was_meant(team, kind, key):
    def annotate(change):
        return team.kubectl("annotate", "--overwrite", kind, "api", change).stderr

    team.apply(wrapped(kind, pod("api", annotations={key: "4Gi"})))
    assert "6Gi" in annotate(f"{SIZE}=6Gi")
    team.kubectl(*command_in(annotate(f"{SIZE}=8Gi")))
    spec = team.get(kind, "api")["spec"]
    template = spec["jobTemplate"]["spec"]["template"] if kind == "CronJob" else spec["template"]
    assert template["metadata"]["annotations"] == {key: "8Gi"}
    assert annotate("note=fine") == ""
    assert '{"tranche.dev/policy":"spread"}' in annotate("tranche.dev/policy=spread")
    assert "it would be refused" in annotate(f"{SIZE}=4096")


def test_annotating_a_job_warns_with_a_command_for_its_pods(team):
    team.apply(wrapped("Job", pod("train", "4Gi")))
    (name,) = until(team.staying)
    team.kubectl(*command_in(team.kubectl("annotate", "job", "train", f"{SIZE}=6Gi").stderr))
    until(lambda: team.placed(name) == 6144)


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
        team.placed(f"p{i}")
        assert placement(team.get("pod", f"p{i}"))["app"][1] == limit


def test_quotas_take_the_same_spellings(team):
    expected = {"4 gi": "4Gi", "4GB": "4G", "25 %": "32Gi", "0.25": "32Gi", 0.5: "64Gi", 0: "0"}
    team.apply(*(quota(f"q{i}", limit) for i, limit in enumerate(expected)))

    def limits():
        return [each.get("status", {}).get("limit") for each in team.get("gmq")["items"]]

    until(lambda: limits() == list(expected.values()))
    for limit, advice in [(4096, "write 4096Mi"), ("150%", "100% or less"), ("-1Gi", "negative")]:
        assert advice in team.refusal(quota("bad", limit))


def test_a_quota_that_cannot_do_as_meant_draws_a_warning(team):
    def warning(limit=None, **spec):
        return team.apply(quota("q", limit, **spec), dry_run=True).stderr

    small = {"models": ["24GB"]}
    assert "8Gi is more than the limit (4Gi)" in warning("4Gi", perPod={"default": "8Gi"})
    assert "50% is more than the limit (8Gi)" in warning("8Gi", perPod={"default": "50%"})
    assert "than the limit (12Gi)" in warning("25%", perPod={"default": "16Gi"}, gpuSelector=small)
    assert "more than perPod.max (4Gi)" in warning(perPod={"default": "50%", "max": "4Gi"})
    assert "more than the largest card (80Gi)" in warning(perPod={"default": "81Gi"})
    assert "40Gi is more than the limit (32Gi)" in warning("25%", guaranteed="40Gi")
    unknown = warning("4Gi", gpuSelector={"models": ["24GB", "H10"]})
    assert 'no card matches "H10"' in unknown and "Simulated 80GB" in unknown
    assert warning("25%", perPod={"default": "16Gi", "max": "50%"}, guaranteed="32Gi") == ""
    assert warning("12Gi", perPod={"default": "50%"}, gpuSelector=small) == ""
    # As Helm would send it. A client-side apply leaves an empty field out.
    empty = json.dumps(quota("q", "4Gi", perPod={"max": None}))
    assert "spec.perPod.max is empty" in team.kubectl("create", "-f", "-", stdin=empty).stderr


def test_only_the_operator_writes_a_placement(team):
    forged = json.dumps({"version": 1, "pools": []})
    team.apply(pod("copy", "1Gi", annotations={PLACEMENT: forged}), pod("waiting", "100Gi"))
    assert team.placed("copy") == 1024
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
        assert "only Tranche's operator may write" in done.stderr
    unchecked = json.dumps({"metadata": {"annotations": {SIZE: "9Gi"}}})
    for attempt in [
        ["annotate", "pod", "copy", "tranche.dev/gpus=2"],
        ["patch", "pod", "copy", "--subresource=status", "-p", unchecked],
    ]:
        assert "cannot be changed once the pod exists" in team.kubectl(*attempt, check=False).stderr
    team.kubectl("annotate", "pod", "copy", "note=fine")


def test_no_container_picks_its_own_cards(team):
    def asking(name, value):
        return container(name, env=[{"name": VISIBLE, "value": value}])

    assert team.apply(pod("all", "4Gi", containers=[asking("app", "all")])).stderr == ""
    said = team.apply(pod("two", "4Gi", containers=[asking("app", "0"), asking("log", "all")]))
    assert 'ignored in container "app": it gets the card of its share' in said.stderr
    assert 'ignored in container "log": it has no share' in said.stderr
    assert (team.placed("all"), team.placed("two")) == (4096, 4096)
    specs = [each["spec"] for each in team.pods().values()]
    containers = [each for spec in specs for each in spec["containers"]]
    assert [each.get("env") for each in containers] == [None, None, NO_CARDS]


def test_kubectl_debug_gets_no_card(team):
    def debug(name, *flags):
        team.kubectl("debug", name, "--image=nvidia/cuda", "--profile=general", *flags)
        return [each.get("env") for each in team.get("pod", name)["spec"]["ephemeralContainers"]]

    team.apply(pod("p", "4Gi"), pod("plain"))
    assert debug("p") == [NO_CARDS]
    assert debug("p", f"--env={VISIBLE}=all") == [NO_CARDS, NO_CARDS]
    assert debug("plain") == [None]
