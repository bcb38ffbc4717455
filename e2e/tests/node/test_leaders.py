"""Changes of leader, and a leader that misses events."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import booked, cluster, leader, ours, pod, quota, send_signal, settle
from support import GIB, until

UNGATE = ["--type=json", "-p", '[{"op": "remove", "path": "/spec/schedulingGates"}]']


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
def test_losing_the_leader_in_a_burst_overbooks_nothing(kubernetes, team, signal):
    """A leader that is stopped wakes up deposed, with its old books."""
    chance, names = random.Random(5), [f"p{i}" for i in range(36)]
    gated = {"schedulingGates": [{"name": "example.com/wait"}]}
    sizes = {name: chance.choice([3, 5, 7, 11]) for name in names}
    team.apply(quota("q", "110Gi"), *(pod(it, f"{size}Gi", **gated) for it, size in sizes.items()))
    nodes = team.get("gpunodes")["items"]
    cards = {it["uuid"]: it["capacityBytes"] for node in nodes for it in node["status"]["cards"]}

    def room_left():
        taken = booked(team.pods().values())
        assert all(size <= cards[card] for card, size in taken.items())
        assert sum(taken.values()) <= 110 * GIB
        return 110 * GIB - sum(taken.values())

    old, is_lost = leader(kubernetes), threading.Event()

    def ungate(name):
        """However slow the signal is, the leader cannot finish before it."""
        if names.index(name) >= 9:
            is_lost.wait(60)
        team.kubectl("patch", "pod", name, *UNGATE)

    try:
        with ThreadPoolExecutor(3) as threads:
            burst = threads.map(ungate, names)
            until(team.staying, pause=0)
            send_signal(old, signal, "operator", "scheduler")
            is_lost.set()
            list(burst)
        until(lambda: room_left() < 11 * GIB, 90)
    finally:
        send_signal(old, "CONT", "operator", "scheduler")
    for name in team.staying():
        assert team.held(name, seconds=120) == (1, sizes[name] * 1024)
    settle(kubernetes)
    until(lambda: team.get("gmq", "q")["status"]["booked"] == f"{110 - room_left() // GIB}Gi")


def test_a_grant_is_released_though_its_deletion_is_missed(kubernetes, team):
    """Field report 17. A new API server has no history, so the operator has to list again."""
    whole = {"node": "node1", "annotations": ours(gpus="2")}
    team.apply(pod("old", "100%", **whole))
    team.held("old")
    team.apply(pod("new", "100%", **whole))
    team.event("new", "the most free on each of 2 cards is 0")
    operator = leader(kubernetes)
    try:
        send_signal(operator, "STOP", "operator")
        cluster("restart", "control", "kube-apiserver", "KILL")
        until(lambda: team.kubectl("delete", "pod", "old", "--force", check=False).returncode == 0)
        cluster("restart", "control", "kube-apiserver", "KILL")
        until(lambda: team.kubectl("get", "pod", "new", check=False).returncode == 0)
    finally:
        send_signal(operator, "CONT", "operator")
    assert team.held("new", seconds=120) == (1, 24576)
    settle(kubernetes)
