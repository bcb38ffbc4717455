"""Changes of leader, and a leader that misses events."""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import booked, cluster, ours, pod, quota
from harness.plane import PORTS, SCHEDULER_PORT
from support import GIB, until


def send(plane, number, *names):
    for name in names:
        plane.processes[name].send_signal(number)


@pytest.mark.parametrize(
    "loss",
    [pytest.param(signal.SIGKILL, marks=pytest.mark.slow), signal.SIGSTOP],
    ids=lambda each: each.name,
)
def test_losing_the_leader_in_a_burst_overbooks_nothing(plane, team, loss):
    """A leader that is stopped wakes up deposed, and still believes in its old bookings."""
    chance = random.Random(5)
    names = [f"p{i}" for i in range(36)]
    gated = {"schedulingGates": [{"name": "example.com/wait"}]}
    sizes = {name: chance.choice([3, 5, 7, 11]) for name in names}
    pods = [pod(name, f"{size}Gi", **gated) for name, size in sizes.items()]
    team.apply(quota("q", "110Gi"), *pods)
    nodes = team.get("gpunodes")["items"]
    cards = {
        card["uuid"]: card["capacityBytes"] for node in nodes for card in node["status"]["cards"]
    }

    def room_left():
        taken = booked(team.pods().values())
        assert all(size <= cards[card] for card, size in taken.items())
        assert sum(taken.values()) <= 110 * GIB
        return 110 * GIB - sum(taken.values())

    plane.start_replica(1)
    is_lost = threading.Event()

    def ungate(name):
        """However slow the signal is, the leader cannot finish before it."""
        if names.index(name) >= 9:
            is_lost.wait(60)
        plane.call("PATCH", f"{team.path}/pods/{name}", {"spec": {"schedulingGates": None}})

    try:
        with ThreadPoolExecutor(3) as threads:
            burst = threads.map(ungate, names)
            until(team.staying, pause=0)
            send(plane, loss, "operator0", "scheduler0")
            is_lost.set()
            list(burst)
        until(lambda: room_left() < 11 * GIB, 90)
    finally:
        send(plane, signal.SIGCONT, "operator0", "scheduler0")
    for name in team.staying():
        assert team.placed(name) == sizes[name] * 1024
    until(lambda: team.get("gmq", "q")["status"]["booked"] == f"{110 - room_left() // GIB}Gi")


@pytest.mark.slow
def test_a_booking_is_released_though_its_pods_deletion_is_missed(plane, team):
    """A new API server has no history, so the operator has to list again."""
    whole = {"node": "node1", "annotations": ours(gpus="2")}
    team.apply(pod("old", "100%", **whole))
    team.placed("old")
    team.apply(pod("new", "100%", **whole))
    team.event("new", "the most free on each of 2 cards is 0")
    try:
        send(plane, signal.SIGSTOP, "operator0")
        cluster("restart", "control", "kube-apiserver", "KILL")
        until(lambda: team.kubectl("delete", "pod", "old", "--force", check=False).returncode == 0)
        cluster("restart", "control", "kube-apiserver", "KILL")
        until(lambda: team.kubectl("get", "pod", "new", check=False).returncode == 0)
    finally:
        send(plane, signal.SIGCONT, "operator0")
    # A scheduler that cannot renew its Lease exits, and there is no kubelet to start it again.
    if plane.processes["scheduler0"].poll() is not None:
        plane.start_scheduler(0)
    assert team.placed("new", seconds=120) == 24576


def test_the_schedulers_probe_passes_only_while_it_and_its_operator_answer(plane):
    def probe():
        return plane.page(PORTS["health"], "/livez/scheduler")

    plane.restart_operator(f"--scheduler-address=127.0.0.1:{SCHEDULER_PORT}")
    assert probe() == "ok"
    plane.stop("scheduler0")
    assert probe() is None and plane.page(PORTS["health"], "/livez") is not None
