"""Changing the share of a pod that exists."""

import json
import re
import time

import pytest

from harness.cluster import AGENT, container, pod, pools, python_pod, quota, settle
from support import GIB, until

RESIZED = "tranche.dev/GpuMemoryResized"
# It takes every GiB that it can get, and keeps no more than /tmp/most says. CUDA would give it the
# total that it started with.
GREEDY = """
import os, time
from support.cuda import Cuda
from support.nvml import Card
cuda, card, blocks, last = Cuda(), Card(), [], None
while True:
    most = int(open("/tmp/most").read() or 99) if os.path.exists("/tmp/most") else 99
    while len(blocks) > most:
        cuda.free(blocks.pop())
    while len(blocks) < most and (block := cuda.alloc(1 << 30)):
        blocks.append(block)
    if (state := (card.memory().total >> 30, len(blocks))) != last:
        print("has", *state, time.time())
    last = state
    time.sleep(0.05)
"""


def comes_to(team, total, held):
    """When the process came to see this total and hold this much, both in GiB."""

    def find():
        last = re.findall(r"has (\d+) (\d+) (\S+)", team.logs("p"))[-1:]
        return next(
            (float(words[2]) for words in last if words[:2] == (str(total), str(held))), None
        )

    return until(find)


def waits_because(team, text):
    until(lambda: (it := team.condition("p", RESIZED)) and text in it["message"])
    assert team.condition("p", RESIZED)["status"] == "False"


def test_a_higher_limit_reaches_a_running_process_or_waits_with_a_reason(team, rival):
    team.apply(quota("q", "40Gi"), python_pod("p", GREEDY, "2Gi", node="node2"))
    rival.apply(pod("neighbour", "50Gi"))
    comes_to(team, 2, 1), rival.held("neighbour")
    team.resize("p", "10 gi")
    asked = time.time()
    # The time is the product's promise, and is several times what it takes.
    assert comes_to(team, 10, 9) - asked < 2
    team.limit_says("p", "limited to 10Gi")

    team.resize("p", "50Gi")
    waits_because(team, 'keeps 10Gi, because it needs 40Gi more and quota "q" has only 30Gi left')
    team.resize("p", "50%")
    waits_because(team, "it needs 30Gi more and its card has 20Gi free")
    team.event("p", "its card has 20Gi free")
    comes_to(team, 10, 9)
    rival.kubectl("delete", "pod", "neighbour")
    comes_to(team, 40, 39)
    until(lambda: team.condition("p", RESIZED)["status"] == "True")
    team.quota_shows("q", booked="40Gi")


@pytest.mark.slow
def test_shrinking_evicts_nobody_and_is_offered_once_it_is_free(team, rival):
    def hold_at_most(count):
        team.run_in("p", "sh", "-c", f"echo {count} >/tmp/most")

    team.apply(python_pod("p", GREEDY, "80Gi"))
    comes_to(team, 80, 79)
    rival.apply(pod("next", "60Gi", "59Gi"))
    team.resize("p", "10Gi")
    comes_to(team, 10, 79)
    hold_at_most(30)
    comes_to(team, 10, 30)
    hold_at_most(99)
    until(lambda: pools(team.get("pod", "p"))[0]["cards"][0]["booked"] < 31 * GIB)
    time.sleep(12)
    comes_to(team, 10, 30)
    assert team.staying() == {"p"} and team.limited("p")["status"] == "True" and not rival.staying()

    hold_at_most(5)
    # It needs slices that the first pod still holds.
    assert rival.held("next") == (59 * 1024, 60 * 1024)
    assert pools(team.get("pod", "p"))[0]["cards"][0]["booked"] == 10 * GIB


@pytest.mark.slow
def test_each_pool_keeps_its_new_size_through_restarts(kubernetes, team):
    own = "gpu-memory.tranche.dev/own"
    team.apply(
        pod("p", "4Gi", annotations={own: "4Gi"}, containers=[container(), container("own")])
    )
    team.held("p"), team.held("p", "own")
    kubernetes.kubectl("delete", "pods", "-l", AGENT, "--wait=false")
    team.resize("p", "8Gi"), team.resize("p", "1Gi", key=own)
    until(lambda: [pool["share"] for pool in pools(team.get("pod", "p"))] == ["1Gi", "8Gi"])
    settle(kubernetes)
    for name, total in (("app", 8192), ("own", 1024)):
        team.kubectl("exec", "p", "-c", name, "--", "kill", "1")
        until(lambda: f"held 1 of {total}" in team.logs("p", name))  # noqa: B023


def test_the_node_holds_back_a_placement_that_overbooks_a_card(kubernetes, team):
    """The test writes what a faulty operator would."""
    operator = f"--as=system:serviceaccount:{kubernetes.name}:tranche-operator"
    team.apply(pod("first", "60Gi"))
    team.held("first")
    team.apply(quota("none", 0), pod("second", "1Gi", node="node2"))
    team.event("second", 'quota "none"')
    (pool,) = pools(team.get("pod", "first"))
    forged = json.dumps({"version": 1, "pools": [{**pool, "share": "1Gi"}]})
    metadata = {"name": "second", "annotations": {"tranche.dev/placement": forged}}
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata}
    text = json.dumps({**binding, "target": {"name": "node2"}})
    team.kubectl(operator, "create", "--validate=false", "-f", "-", stdin=text)
    team.event("second", "books 60Gi of GPU-")
    assert team.phase("second") == "Pending"
    team.kubectl("delete", "pod", "first")
    team.held("second")
