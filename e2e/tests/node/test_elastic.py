"""Elastic pods on a node: grants, parking, and making room for bookings."""

import json
import re
import time

import pytest

from harness.cluster import (
    PARKED,
    container,
    delivery,
    elastic,
    ours,
    pod,
    python_pod,
    send_signal,
    settings,
    settle,
    unguarded_pod,
)
from harness.node import Node
from support import GIB, MIB, until

NODE = "node2"
USE_PODS_ALLOCATOR = "import support.pool; support.pool.LIBRARIES = support.Path('/.tranche/lib')"
PROGRAM = """
import ctypes, os, signal, time
from support import GIB, MIB
from support.cuda import Cuda
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
cuda, mark = Cuda(), os.getpid() + int(time.time())
block = cuda.alloc({size})
cuda.must("cuMemsetD32Async", block, mark, ctypes.c_size_t(1), None)
{more}
cuda.must("cuCtxSynchronize")
print("ready")
while signal.sigwait([signal.SIGUSR1]):
    word = ctypes.c_uint32()
    cuda.must("cuMemcpyDtoHAsync_v2", ctypes.byref(word), block, ctypes.c_size_t(4), None)
    cuda.must("cuCtxSynchronize")
    print("answered", word.value == mark)
"""


@pytest.fixture
def node(kubernetes):
    return Node(kubernetes, NODE)


@pytest.fixture
def team(team):
    """All but 5 GiB of the node's one card are booked."""
    team.apply(pod("filler", "75Gi", hold="74Gi", node=NODE))
    team.held("filler")
    return team


def server(name, size="2 * GIB", share="0", limit="3Gi", more="", **annotations):
    """It answers each SIGUSR1 from its GPU memory."""
    source = PROGRAM.format(size=size, more=more)
    return python_pod(name, source, share, NODE, gpu_memory_limit=limit, **annotations)


def start(team, *pods):
    team.apply(*pods)
    for name in (each["metadata"]["name"] for each in pods):
        until(lambda name=name: "ready" in team.logs(name))


def answers(team, name):
    return re.findall(r"answered (\w+)", team.logs(name))


def request(team, name):
    send_signal(team.get("pod", name), "SIGUSR1", "app")


def ask(team, name):
    before = answers(team, name)
    request(team, name)
    until(lambda: answers(team, name) == [*before, "True"], 30)


def reaches(team, name, reason, seconds=30):
    def find():
        condition = team.condition(name, PARKED) or {}
        return condition if condition.get("reason") == reason else print(name, condition)

    return until(find, seconds)


def use_of(node, name, state):
    def find():
        pools = (
            each["grants"][0] for each in node.status().get("pods", []) if each["name"] == name
        )
        return next((pool for pool in pools if pool["elastic"]["state"] == state), None)

    return until(find)


def test_a_pod_with_no_share_bursts_and_the_audit_and_the_scheduler_know_it(team, node):
    team.apply(elastic("burst", "0", "4Gi", hold="3Gi", node=NODE))
    assert team.held("burst") == (3072, 4096)
    until(lambda: use_of(node, "burst", "Awake")["usedBytes"] > 3 * GIB)
    assert use_of(node, "burst", "Awake")["elastic"]["grantBytes"] >= 3 * GIB
    assert node.metric("pool_burst_bytes", pod="burst") > 3 * GIB
    time.sleep(5)
    assert team.limited("burst")["reason"] == "Guard"
    assert node.status()["cards"][0]["unbookedUseBytes"] == 0
    assert "XLA_PYTHON_CLIENT_PREALLOCATE=false" in team.shell("burst", "env")
    assert team.condition("filler", PARKED) is None

    # Its one slice is a spare, so all that is unbooked can still be booked.
    team.apply(pod("whole", "5Gi", hold="4900Mi", node=NODE))
    assert team.held("whole") == (4900, 5120)
    assert reaches(team, "burst", "Parked")["status"] == "True"
    assert team.condition("burst", "Ready")["status"] == "True"
    team.event("burst", "in host memory")
    use = use_of(node, "burst", "Parked")
    assert use["usedBytes"] == 0 and use["elastic"]["parkedBytes"] > 3 * GIB
    until(lambda: node.metric("parked_byte_seconds_total", namespace=team.name) > 0)


@pytest.mark.slow
def test_six_servers_start_at_once_on_room_for_two_and_all_answer(team, node):
    names = [f"server-{number}" for number in range(6)]
    before = node.metric("parkings_total")
    start(team, *(server(name, limit="2304Mi") for name in names))
    for name in [*names, *names[::-1]]:
        ask(team, name)
    assert node.metric("parkings_total") - before >= 12
    assert {each["status"]["phase"] for each in team.pods().values()} == {"Running"}


def test_park_after_parks_a_pod_within_its_share_and_a_call_wakes_it(team, node):
    start(team, server("timed", "GIB", share="2Gi", park_after="3s"))
    for _ in range(2):
        reaches(team, "timed", "Parked")
        ask(team, "timed")
        reaches(team, "timed", "Awake")
    reaches(team, "timed", "Parked")
    time.sleep(2.5)
    assert GIB < node.metric("pool_peak_bytes", pod="timed") < 1.25 * GIB


@pytest.mark.slow
def test_a_pool_on_two_cards_leaves_both_for_a_booking_on_one(team, kubernetes):
    """The shared allocator has pages on each, and the answer comes from the second."""
    more = f"""{USE_PODS_ALLOCATOR}
heap = support.pool.Pool()
heap.alloc(100 * MIB), cuda.use(1), cuda.alloc(5 * GIB)
block = ctypes.c_uint64(heap.alloc(100 * MIB, device=1))
cuda.must("cuMemsetD32Async", block, mark, ctypes.c_size_t(1), None)"""
    node, source = Node(kubernetes), PROGRAM.format(size="5 * GIB", more=more)
    start(team, python_pod("wide", source, "0", node.name, gpu_memory_limit="6Gi", gpus="2"))
    team.apply(node.pod_on_card("booked", 0))
    team.held("booked")
    reaches(team, "wide", "Parked")
    until(lambda: node.metric("pool_parked_bytes", pod="wide") > 10 * GIB)
    request(team, "wide")
    reaches(team, "wide", "NoRoom")
    team.kubectl("delete", "pod", "booked")
    until(lambda: answers(team, "wide") == ["True"], 30)


def test_a_shared_allocator_gives_back_its_idle_memory_and_nothing_is_parked(team, node):
    cache = "from support.pool import *; heap = Pool(); heap.free(heap.alloc(3 * GIB))"
    start(team, server("cache", "MIB", limit="4Gi", more=f"{USE_PODS_ALLOCATOR}; {cache}"))
    before = node.metric("parkings_total")
    team.apply(pod("booked", "4Gi", hold="3Gi", node=NODE))
    team.held("booked")
    assert node.metric("parkings_total") == before


def test_a_raise_parks_what_is_in_its_way_and_a_pod_with_no_room_says_so(team):
    team.apply(pod("grows", "1Gi", node=NODE))
    start(team, server("idle"))
    team.resize("grows", "4Gi")
    team.limit_says("grows", "limited to 4Gi")
    reaches(team, "idle", "Parked")

    request(team, "idle")
    reaches(team, "idle", "NoRoom")
    team.event("idle", "cannot wake")
    team.resize("grows", "1Gi")
    until(lambda: answers(team, "idle") == ["True"])


def test_raising_a_pods_own_share_over_its_burst_parks_nothing(team, node):
    start(team, server("own", "4 * GIB", limit="4608Mi"))
    before = node.metric("parkings_total")
    team.resize("own", "4608Mi")
    until(lambda: use_of(node, "own", "Awake")["elastic"]["shareBytes"] == 4608 * MIB)
    assert node.metric("parkings_total") == before


def test_a_pod_that_cannot_be_parked_says_why_and_is_evicted_only_for_a_booking(team):
    start(team, server("managed", more="cuda.alloc_managed(4 * MIB)"))
    assert "managed (unified) memory" in reaches(team, "managed", "CannotPark")["message"]
    team.apply(elastic("late", "0", "4Gi", hold="3Gi", node=NODE, restartPolicy="Never"))
    until(lambda: "no room could be made" in team.logs("late"), 30)
    team.event("late", "the card had no room for its burst")
    ask(team, "managed")

    team.apply(pod("booked", "4Gi", hold="3Gi", node=NODE))
    team.event("managed", "another pod has booked")
    assert team.held("booked") == (3072, 4096) and "managed" not in team.staying()


def test_a_pod_is_not_parked_into_its_memory_limit(team):
    app = container(hold="1Gi", resources={"limits": {"memory": "1Gi"}})
    team.apply(elastic("tight", "0", "2Gi", "2s", containers=[app], node=NODE))
    assert "its memory limit of 1Gi has no room" in reaches(team, "tight", "CannotPark")["message"]
    assert team.get("pod", "tight")["status"]["containerStatuses"][0]["restartCount"] == 0


def test_containers_of_one_pool_and_of_their_own_are_parked(team, node):
    containers = [container(name, "512Mi") for name in ("app", "peer", "own")]
    own = {"gpu-memory.tranche.dev/own": "0"}
    own |= {"gpu-memory-limit.tranche.dev/own": "1Gi"}
    annotations = ours(containers="app,peer") | own
    team.apply(
        elastic("three", "0", "2Gi", containers=containers, annotations=annotations, node=NODE)
    )
    assert [team.held("three", name)[1] for name in ("app", "peer", "own")] == [2048, 2048, 1024]
    team.apply(pod("whole", "5Gi", hold="4900Mi", node=NODE))
    team.held("whole")
    until(lambda: node.metric("pool_parked_bytes", pod="three") > 1536 * MIB)
    assert "three" in team.staying()


@pytest.mark.slow
def test_a_program_that_ignores_its_grant_is_evicted(team):
    cheat = unguarded_pod("cheat", "0", "2Gi", node=NODE, annotations=ours(gpu_memory_limit="3Gi"))
    team.apply(cheat)
    team.event("cheat", "does not wait for a grant")
    until(lambda: "cheat" not in team.staying())


@pytest.mark.slow
def test_the_next_agent_carries_on_and_meanwhile_every_pod_keeps_what_it_has(team, node):
    start(team, server("parked", "4 * GIB", limit="4608Mi"))
    start(team, server("awake", "4 * GIB", limit="4608Mi"))
    since = reaches(team, "parked", "Parked")["lastProbeTime"]
    node.replace_agent()
    assert reaches(team, "parked", "Parked")["lastProbeTime"] == since

    agent = node.agent()
    send_signal(agent, "SIGSTOP", "agent")
    try:
        request(team, "parked")
        ask(team, "awake")
        assert answers(team, "parked") == []
    finally:
        send_signal(agent, "SIGKILL", "agent")
    until(lambda: answers(team, "parked") == ["True"])
    ask(team, "awake")
    settle(node.system)


@pytest.mark.slow
def test_an_agent_that_is_killed_in_the_middle_of_parking_loses_nothing(team, node):
    start(team, server("first", "4 * GIB", limit="4608Mi"))
    uid = team.get("pod", "first")["metadata"]["uid"]
    agent = json.dumps(node.agent()["status"]["containerStatuses"][0]["containerID"].split("/")[-1])
    team.apply(server("second", "4 * GIB", limit="4608Mi"))
    node.shell(f"""
        timeout 60 sh -c 'until grep -q " park" /var/lib/tranche/pods/{uid}/0/grant; do sleep .01; done' &&
        ctr --namespace k8s.io tasks kill --signal SIGKILL {agent}
    """)
    until(lambda: "ready" in team.logs("second"))
    ask(team, "first")
    ask(team, "second")
    settle(node.system)


@pytest.mark.slow
def test_busy_pods_that_do_not_fit_together_take_turns(team, node):
    def calls(name):
        return team.logs(name).count("returned")

    app = container(command=["gpu-hold", "3Gi", "1"])
    with settings(node.system, "elastic.turnSeconds=4"):
        settle(node.system)
        team.apply(*(elastic(name, "0", "4Gi", containers=[app], node=NODE) for name in "ab"))
        until(lambda: min(map(calls, "ab")) >= 10)
        assert 3 <= node.metric("parkings_total") <= 10


@pytest.mark.slow
def test_the_same_holds_with_dra(team, node):
    with delivery(node.system, "dra"):
        team.apply(elastic("burst", "0", "4Gi", hold="3Gi", node=NODE))
        assert team.held("burst") == (3072, 4096)
        assert team.get("pod", "burst")["spec"]["resourceClaims"]
        team.apply(pod("whole", "5Gi", hold="4900Mi", node=NODE))
        assert team.held("whole") == (4900, 5120)
        reaches(team, "burst", "Parked")
        team.kubectl("delete", "pods", "burst", "whole")
