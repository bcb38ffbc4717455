"""A cluster that runs the first release is upgraded, and then rolled back."""

import json
import re

import pytest

from harness.cluster import (
    IMAGE,
    OPERATOR,
    Namespace,
    cluster,
    placement,
    pod,
    python_pod,
    quota,
    running_cluster,
    send_signal,
    settle,
)
from support import CHART, GIB, GUARD, until

pytestmark = pytest.mark.slow

# It takes every GiB that it can get, and gives them back once the card is smaller than that.
GREEDY = """
import time
from support.cuda import Cuda
from support.nvml import Card
cuda, card, blocks, last = Cuda(), Card(), [], None
while True:
    total = card.memory().total >> 30
    while len(blocks) >= total:
        cuda.free(blocks.pop())
    while block := cuda.alloc(1 << 30):
        blocks.append(block)
    if (total, len(blocks)) != last:
        print("has", *(last := (total, len(blocks))))
    time.sleep(0.2)
"""
# Choices that an administrator of the first release may have made.
CHOSEN = ["pods.policy=spread", "peers.hami=true", "operator.evictForDriverUpgrade=true"]


@pytest.fixture(scope="module")
def kubernetes(first_release, worker):
    with running_cluster("simulated", f"{worker}-upgrade", release=first_release / "dist"):
        yield Namespace("tranche-system")


def helm(system, *arguments, runs):
    cluster("helm", "--namespace", system.name, *arguments, "--wait", "--timeout=5m")
    settle(system)
    until(lambda: len(system.pods("-l", OPERATOR)) == 2)
    images = {each["spec"]["containers"][0]["image"] for each in system.pods().values()}
    assert images == {f"localhost/tranche:{runs}"}


def comes_to(team, name, gib):
    """The pod's process sees a card of this size, and has been refused its last GiB."""
    until(lambda: re.findall("has .*", team.logs(name))[-1:] == [f"has {gib} {gib - 1}"])

    def reported():
        pods = team.get("gpunode", "node2")["status"].get("pods", [])
        grants = [each["grants"][0] for each in pods if each["name"] == name]
        return [(each["limitBytes"] // GIB, each["usedBytes"] // GIB) for each in grants]

    until(lambda: reported() == [(gib, gib - 1)])
    until(lambda: (team.limited(name) or {}).get("status") == "True")


def resize(team, name, gib):
    team.resize(name, f"{gib}Gi")
    comes_to(team, name, gib)
    until(
        lambda: (team.condition(name, "tranche.dev/GpuMemoryResized") or {}).get("status") == "True"
    )


def guard_of(team, name):
    return team.run_in(name, "sha256sum", "/.tranche/lib/libtranche_guard.so").stdout.split()[0]


def restarts(team, name):
    return team.get("pod", name)["status"]["containerStatuses"][0]["restartCount"]


def check_examples(first_release, team):
    """Each is admitted, and its pods are placed."""
    pods = {"allocator": 1, "containers": 1, "ddp": 2, "model-servers": 3, "pod": 1, "quota": 0}
    for example in sorted(first_release.glob("examples/*.yaml")):
        text = re.sub(r"image: [^\s,]+", f"image: {IMAGE}", example.read_text())
        team.kubectl("apply", "-f", "-", stdin=text)
        count = pods[example.stem]
        until(lambda count=count: sum(map(bool, map(placement, team.pods().values()))) == count)
        team.kubectl("delete", "--cascade=foreground", "-f", "-", stdin=text)
        until(lambda: not team.pods(), 120)


def test_pods_and_quotas_go_through_an_upgrade_and_a_rollback(
    first_release, kubernetes, team, rival, new_team
):
    version = CHART.stem.removeprefix("tranche-")
    (old_chart,) = first_release.glob("dist/*.tgz")
    chosen = [f"--set={value}" for value in CHOSEN]
    helm(kubernetes, "upgrade", "tranche", old_chart, "--reuse-values", *chosen, runs="0.1.0")
    team.apply(
        quota("q", "20Gi", guaranteed="4Gi", perPod={"max": "10Gi"}),
        python_pod("old", GREEDY, "4Gi", node="node2"),
        pod("restarts", "6Gi", "1Gi"),
    )
    comes_to(team, "old", 4)
    assert team.held("restarts") == (1024, 6144)
    team.apply(pod("waits", "10Gi"), dry_run=True)
    resize(team, "old", 5)
    team.apply(pod("waits", "10Gi"))
    team.event("waits", "quota q has 9Gi left")
    old_guard, spec = guard_of(team, "old"), team.get("gmq", "q")["spec"]
    kubernetes.kubectl("annotate", "node", "node1", "tranche.dev/reserve=1Gi")

    # --reuse-values gives the new templates only the old chart's values.
    helm(kubernetes, "upgrade", "tranche", CHART, "--reuse-values", runs=version)
    assert team.get("gmq", "q")["spec"] == spec
    team.quota_shows("q", booked="11Gi", waitingPods=1)
    comes_to(team, "old", 5)
    assert "exit code 3" in team.run_in("old", "gpu-hold", "2Gi").stderr
    team.kubectl("annotate", "pod", "old", "tranche.dev/compute-limit=20%")
    team.event("old", "the guard of release 0.1")
    team.why("old", "create the pod again")
    team.kubectl("annotate", "pod", "old", "tranche.dev/compute-limit-")
    resize(team, "old", 7)
    resize(team, "old", 3)
    assert team.held("waits") == (1, 10240)
    team.kubectl("delete", "pod", "waits")
    send_signal(team.get("pod", "restarts"), "KILL", "app")
    until(lambda: restarts(team, "restarts") == 1)
    assert team.held("restarts") == (1024, 6144)
    assert guard_of(team, "old") == guard_of(team, "restarts") == old_guard

    team.apply(python_pod("new", GREEDY, "4Gi", node="node2"))
    rival.apply(pod("restarts", "2Gi"))
    rival.held("restarts")
    comes_to(team, "new", 4)
    new_guard = cluster("on", "control", "sha256sum", GUARD).stdout.split()[0]
    assert guard_of(team, "new") == new_guard != old_guard
    shown = json.loads(team.tranche("top", "--output=json").stdout)
    assert {each["name"] for each in shown["pools"]} == {"old", "new", "restarts"}
    check_examples(first_release, new_team())
    # Every value that the old chart had is still accepted.
    values = first_release / "charts/tranche/values.yaml"
    cluster("helm", "-n", kubernetes.name, "upgrade", "tranche", CHART, "-f", values, "--dry-run")

    helm(kubernetes, "rollback", "tranche", runs="0.1.0")
    team.quota_shows("q", booked="13Gi")
    for name, before in (("old", 3), ("new", 4)):
        comes_to(team, name, before)
        resize(team, name, before + 2)
        assert (team.phase(name), restarts(team, name)) == ("Running", 0)
    send_signal(rival.get("pod", "restarts"), "KILL", "app")
    until(lambda: restarts(rival, "restarts") == 1)
    assert rival.held("restarts") == (1, 2048)
    team.apply(pod("after", "2Gi"))
    assert team.held("after") == (1, 2048)

    # The agent of the first release has written in the state folder since.
    helm(kubernetes, "upgrade", "tranche", CHART, "--reset-then-reuse-values", runs=version)
    for name, size in (("old", 5), ("new", 6)):
        comes_to(team, name, size)
    assert team.staying() == {"old", "new", "restarts", "after"}
