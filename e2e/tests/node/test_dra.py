"""`delivery: dra`, with a real kubelet."""

import json
import os
import signal
import time

import pytest

from chaos.run import run
from harness.cluster import (
    cluster,
    container,
    delivery,
    operator_settings,
    ours,
    pod,
    quota,
    send_signal,
    settle,
    wrapped,
)
from harness.node import STATE, Node
from harness.plane import DRA
from support import until

pytestmark = pytest.mark.slow
CLAIMED = "tranche.dev/claimed-slices"


def is_limited(namespace, name, mib):
    """Whether the pod's container runs, sees this limit, and is refused more."""
    said = namespace.run_in(name, "gpu-hold", f"{mib}Mi")
    return "exit code 3" in said.stderr and f"of the {mib} MiB limit" in said.stderr


def test_a_cluster_switches_to_dra_and_back_with_pods_running(kubernetes, team):
    team.apply(pod("old", "4Gi", node="node2"))
    team.held("old")
    with delivery(kubernetes, "dra"):
        team.apply(pod("new", "6Gi", node="node2"))
        assert team.held("new") == (1, 6144)
        team.resize("old", "5Gi")
        until(lambda: is_limited(team, "old", 5120))
    team.apply(pod("newest", "2Gi", node="node2"))
    team.held("newest")
    claims = {name: "resourceClaims" in each["spec"] for name, each in team.pods().items()}
    assert claims == {"old": False, "new": True, "newest": False}
    team.resize("new", "7Gi")
    cluster("reboot", "node2")
    until(lambda: is_limited(team, "new", 7168), 120)
    settle(kubernetes)
    team.kubectl("delete", "pod", "new", "--timeout=30s")


def test_a_pod_that_keeps_the_default_scheduler_runs_limited_through_a_reboot(kubernetes, team):
    with operator_settings(kubernetes, "delivery=dra", "pods.keepSchedulers={default-scheduler}"):
        team.apply(*(pod(name, "14Gi", node="node1", schedulerName="tranche") for name in "ab"))
        team.held("a")
        team.held("b")
        team.apply(pod("p", "16Gi"))
        assert team.held("p") == (1, 16384)
        spec = team.get("pod", "p")["spec"]
        assert (spec["schedulerName"], spec["nodeName"]) == ("default-scheduler", "node2")
        team.resize("p", "17Gi")
        cluster("reboot", "node2")
        until(lambda: is_limited(team, "p", 17408), 120)
        settle(kubernetes)
    team.kubectl("delete", "pod", "--all", "--timeout=30s")


def test_cards_that_another_dra_driver_offers_are_left_alone(kubernetes):
    node = Node(kubernetes)
    spec = {
        "driver": "gpu.nvidia.com",
        "nodeName": node.name,
        "pool": {"name": node.name, "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": "gpu-1", "attributes": {"uuid": {"string": node.cards[1]}}}],
    }
    kind = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice"}
    kubernetes.apply({**kind, "metadata": {"name": "nvidia"}, "spec": spec})
    try:
        status = node.shows(withheld=[(1, "Contested")])
        assert "gpu.nvidia.com" in status["withheld"][0]["message"]
    finally:
        kubernetes.kubectl("delete", "resourceslice", "nvidia")
        node.kubectl("annotate", "tranche.dev/cards=0,1")
        node.shows()
        node.kubectl("annotate", "tranche.dev/cards-")


@pytest.fixture(scope="class")
def dra(kubernetes):
    with delivery(kubernetes, "dra"):
        yield


@pytest.mark.usefixtures("dra")
class TestWithDra:
    def test_pods_of_every_shape_are_limited(self, team):
        own_path = container(env=[{"name": "TRITON_LIBCUDA_PATH", "value": "/mine"}])
        several = pod(
            "several",
            "4Gi",
            annotations={**ours(containers="init,app,peer"), "gpu-memory.tranche.dev/own": "1Gi"},
            initContainers=[container("init", command=["sh", "-c", "gpu-hold 4Gi; test $? = 3"])],
            containers=[own_path, container("peer"), container("own"), container("none")],
        )
        several["spec"]["containers"][3]["command"] = ["sh", "-c", "! ls /dev/nvidia* && sleep 999"]
        by_slices = pod(
            "slices", containers=[container(resources={"limits": {"tranche.dev/slices": 8}})]
        )
        manifests = [several, by_slices, pod("userns", "3Gi", hostUsers=False)]
        team.apply(quota("q", "10Gi"), *manifests)
        assert [team.held("several", name)[1] for name in ("app", "peer", "own")] == [
            4096,
            4096,
            1024,
        ]
        assert (team.held("slices"), team.held("userns")) == ((1, 2048), (1, 3072))
        assert team.shell("several", "echo $TRITON_LIBCUDA_PATH") == "/mine\n"
        team.kubectl("wait", "--for=condition=Ready", "pods", "--all", "--timeout=30s")
        until(lambda: (team.limited("several") or {}).get("status") == "True")
        team.apply(*manifests)

        team.apply(pod("late", "1Gi"))
        team.event("late", 'quota "q" has none left')
        team.resize("userns", "2Gi")
        team.held("late")
        assert is_limited(team, "userns", 2048)

    def test_pods_come_back_limited_after_a_reboot(self, kubernetes, team):
        here = {"node": "node2"}
        team.apply(
            wrapped("Deployment", pod("served", "50Gi", **here)), pod("bare", "30Gi", **here)
        )
        names = until(lambda: len(found := team.staying()) == 2 and found)
        for name in names:
            team.held(name)
        node = Node(kubernetes, "node2")
        before = node.agent()["status"]["containerStatuses"][0]["restartCount"]
        cluster("reboot", "node2")

        def agent_runs():
            (status,) = node.agent()["status"]["containerStatuses"]
            return status["restartCount"] > before and "running" in status["state"]

        until(agent_runs, 120)
        began = time.monotonic()
        (served,) = names - {"bare"}
        until(lambda: is_limited(team, "bare", 30720) and is_limited(team, served, 51200), 45)
        print(f"The pods were back {time.monotonic() - began:.1f} s after the agent")
        assert team.staying() == names
        settle(kubernetes)

    def test_a_container_restarts_limited_with_no_agent_and_its_lost_record_is_rebuilt(
        self, kubernetes, team
    ):
        team.apply(pod("p", "4Gi", node="node1"))
        team.held("p")
        node, running = Node(kubernetes), team.get("pod", "p")
        record = f"{STATE}/pods/{running['metadata']['uid']}/*.json"
        agent = node.agent()
        send_signal(agent, "STOP", "agent")
        try:
            send_signal(running, "KILL", "app")
            until(lambda: team.get("pod", "p")["status"]["containerStatuses"][0]["restartCount"])
            until(lambda: is_limited(team, "p", 4096))
            node.shell(f"rm {record}")
        finally:
            send_signal(agent, "KILL", "agent")
        team.resize("p", "5Gi")
        until(lambda: is_limited(team, "p", 5120))
        assert json.loads(node.shell(f"cat {record}"))["containers"]["app"]["guard"]
        settle(kubernetes)

    def test_a_bound_pod_whose_claim_has_lost_its_slot_starts_all_the_same(self, kubernetes, team):
        """That is what `kube-scheduler` does to it after a bind that only seemed to fail."""

        def claim():
            (found,) = team.get("resourceclaims")["items"]
            return found

        kubelet = int((team.api.state / "node1/kubelet.pid").read_text())
        os.kill(kubelet, signal.SIGSTOP)
        try:
            team.apply(pod("p", "4Gi", node="node1"))
            team.placed("p")
            path = f"{DRA}/namespaces/{team.name}/resourceclaims/{claim()['metadata']['name']}"
            lost = {"status": {"reservedFor": None, "allocation": None}}
            team.api.call("PATCH", f"{path}/status", lost)
            team.api.call("PATCH", path, {"metadata": {"finalizers": None}})
        finally:
            os.kill(kubelet, signal.SIGCONT)
        team.event("p", "is not allowed to use ResourceClaim")
        assert team.held("p") == (1, 4096)
        team.kubectl("delete", "pod", "p")
        until(lambda: not team.get("resourceclaims")["items"])

    def test_a_claim_gives_no_card_to_any_other_pod(self, team):
        team.apply(pod("owner", "4Gi", node="node1"))
        team.held("owner")
        (made,) = team.get("pod", "owner")["status"]["resourceClaimStatuses"]
        app = container(resources={"claims": [{"name": "c"}]})
        for name, source in (
            ("borrower", {"resourceClaimName": made["resourceClaimName"]}),
            ("unshared", {"resourceClaimTemplateName": "tranche"}),
        ):
            team.apply(pod(name, containers=[app], resourceClaims=[{"name": "c", **source}]))
        team.event("borrower", "only for the pod that Tranche added it to")
        team.event("unshared", "not one that Tranche added")
        assert team.phase("borrower") == team.phase("unshared") == "Pending"

    def test_a_resource_quota_counts_claimed_slices_and_doctor_says_when_it_does_not(self, team):
        def limit(resource):
            kind = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "r"}}
            team.apply({**kind, "spec": {"hard": {f"requests.{resource}": "16"}}})
            until(
                lambda: f"requests.{resource}" in team.get("quota", "r")["status"].get("used", {})
            )

        limit("tranche.dev/slices")
        said = team.tranche("doctor", "--no-pod", check=False)
        assert said.returncode == 1 and f"Add requests.{CLAIMED}" in said.stdout
        limit(CLAIMED)
        team.tranche("doctor")
        assert "exceeded quota" in team.refusal(pod("p", "5Gi"))
        team.apply(pod("p", "3Gi"))
        team.held("p")
        assert CLAIMED in team.resize("p", "5Gi", check=False).stderr

    def test_a_node_whose_runtime_has_no_cdi_says_so(self, kubernetes):
        node = Node(kubernetes)
        settings = "/etc/containerd/conf.d/zz-no-cdi.toml"
        node.shell(
            f"mkdir -p $(dirname {settings}); printf '[a]\\nenable_cdi = false\\n' >{settings}"
        )
        try:
            node.replace_agent()
            assert "DRA needs CDI" in node.shows("NoInjection")["conditions"][0]["message"]
        finally:
            node.shell(f"rm {settings}")
        node.shows()

    def test_chaos_in_short_with_reboots(self):
        run(60, seed=1, at_once=12, has_dra=True)
