"""Compute weights, limits and the latency class on a node. Pods report what the driver was told."""

import json
import re
import time

import pytest

from harness.cluster import process_of, python_pod, send_signal, settle
from harness.node import Node
from support import until

NODE = "node2"
PROGRAM = """
import json, time
from support.cuda import Cuda
cuda = Cuda()
while True:
    paused, began = 0, time.monotonic()
    while (before := time.monotonic()) < began + 0.9:
        cuda.must("cuCtxSynchronize")
        paused += (took := time.monotonic() - before) * (took > 0.02)
        time.sleep(0.005)
    print(json.dumps([cuda.api.simulated_time_slice(), paused / (time.monotonic() - began)]))
"""


@pytest.fixture
def node(kubernetes):
    found = Node(kubernetes, NODE)
    yield found
    found.tell_nvml()


def worker(name, **annotations):
    return python_pod(name, PROGRAM, "2Gi", NODE, **annotations)


def runs_with(team, name, microseconds, paused=0):
    def find():
        lines = team.logs(name).splitlines()
        time_slice, part = json.loads(lines[-1]) if lines else (0, 0)
        return abs(time_slice / microseconds - 1) < 0.05 and abs(part - paused) < 0.15

    until(find)


def gpu_seconds(node, team, pod):
    return node.metric("gpu_seconds_total", namespace=team.name, workload=f"pod/{pod}")


def test_weights_and_limits_follow_the_annotations_and_the_neighbours(node, team):
    team.apply(worker("plain"), worker("heavy", compute_weight="30"))
    runs_with(team, "heavy", 5994)
    runs_with(team, "plain", 2048)
    team.kubectl("annotate", "--overwrite", "pod", "heavy", "tranche.dev/compute-weight=5")
    runs_with(team, "plain", 4021)
    team.kubectl("annotate", "pod", "plain", "tranche.dev/compute-limit=25%")
    runs_with(team, "plain", 32768, paused=0.75)
    team.kubectl("annotate", "pod", "plain", "tranche.dev/compute-limit-")
    team.kubectl("delete", "pod", "heavy", "--wait=false", "--grace-period=1")
    runs_with(team, "plain", 2048)


def test_a_limit_of_half_gets_the_longest_slice_beside_a_busy_pod(node, team):
    team.apply(worker("plain"), worker("limited", compute_limit="50%"))
    runs_with(team, "limited", 32768, paused=0.5)
    runs_with(team, "plain", 2048)


def test_gpu_time_is_divided_by_nvmls_samples_and_shown(node, team):
    """They already show the time that each process has had, so a weight must not count again."""
    team.apply(worker("plain", compute_weight="30"), worker("heavy"))
    runs_with(team, "plain", 5994)
    node.tell_nvml("0 busy 80", f"0 samples {process_of(team.get('pod', 'heavy'))} 3")

    def ratio(pod):
        return node.metric("pod_gpu_time_ratio", namespace=team.name, pod=pod)

    until(lambda: ratio("heavy") > 0.5)
    assert 2.5 < ratio("heavy") / ratio("plain") < 3.7
    assert gpu_seconds(node, team, "heavy") > 2 * gpu_seconds(node, team, "plain") > 0
    until(lambda: 50 <= node.status()["cards"][0].get("utilizationPercent", 0) <= 80)
    until(lambda: re.search(r"heavy .*~[456]\d%", team.tranche("top").stdout))


def test_a_pod_is_not_billed_for_the_next_one_to_wake_an_idle_card(node, team):
    def work_without(idle):
        node.tell_nvml("0 busy 100", f"0 samples {process_of(team.get('pod', idle))} 0")

    team.apply(worker("first"), worker("second"))
    for name in ("first", "second"):
        runs_with(team, name, 2048)
    work_without("second")
    until(lambda: gpu_seconds(node, team, "first") > 3)
    node.tell_nvml()
    # Two readings find the card idle, and the counters catch up.
    time.sleep(6)
    before = gpu_seconds(node, team, "first")
    work_without("first")
    until(lambda: gpu_seconds(node, team, "second") > 3)
    assert gpu_seconds(node, team, "first") == before


@pytest.mark.slow
def test_neighbours_of_a_latency_pod_take_turns_and_need_no_agent_for_that(kubernetes, node, team):
    team.apply(worker("first"), worker("second"), worker("server", compute_class="latency"))
    for name in ("first", "second"):
        runs_with(team, name, 256, paused=0.5)
    runs_with(team, "server", 16384)

    agent, lines_before = node.agent(), team.logs("first").count("\n")
    send_signal(agent, "STOP", "agent")
    until(lambda: team.logs("first").count("\n") > lines_before + 2)
    send_signal(agent, "KILL", "agent")
    settle(kubernetes)
    runs_with(team, "first", 256, paused=0.5)
    team.kubectl("delete", "pod", "second", "--wait=false", "--grace-period=1")
    runs_with(team, "first", 256)


@pytest.mark.slow
def test_a_node_whose_driver_cannot_pause_says_so_and_takes_only_plain_pods(node, team):
    """As in an upgrade, the card has a pod when the agent first meets the driver."""
    team.apply(worker("old"))
    runs_with(team, "old", 2048)
    node.tell_nvml("0 no-pausing")
    node.shell("rm -f /var/lib/tranche/tested/*.compute")
    node.replace_agent()
    assert node.shows()["compute"]

    team.kubectl("delete", "pod", "old", "--grace-period=1")
    until(lambda: "refused to pause" in node.status().get("computeProblem", ""))
    team.apply(worker("limited", compute_limit="50%"), worker("plain"))
    runs_with(team, "plain", 2048)
    assert team.phase("limited") == "Pending"

    # A test may fail by chance, so the agent tries again.
    node.tell_nvml()
    team.kubectl("delete", "pod", "plain", "--grace-period=1")
    until(lambda: team.phase("limited") == "Running", 120)
    runs_with(team, "limited", 2048, paused=0.5)
