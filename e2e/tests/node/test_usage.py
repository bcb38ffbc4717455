"""What pods have booked and used: the bill from a real Prometheus, and the figures on the pod."""

import json
import threading
import time

import pytest

from harness.cluster import (
    booked,
    cluster,
    container,
    leader,
    pod,
    send_signal,
    settle,
    team_quota,
    wrapped,
)
from harness.node import STATE, Node
from harness.prometheus import URL, running_prometheus
from support import GIB, MIB, TRANCHE, until

# What the simulated driver takes for a process's context.
CONTEXT = 72 * MIB
# The same on a pod, where figures are rounded up to 64 MiB.
ROUNDED_CONTEXT = 128 * MIB
USAGE = "tranche.dev/GpuMemoryUsage"


class Bookings(threading.Thread):
    """Adds up a namespace's byte-seconds from what the API server shows, moment by moment."""

    def __init__(self, namespace):
        super().__init__(daemon=True)
        self.namespace, self.byte_seconds = namespace, 0
        self.start()

    def run(self):
        size, since = 0, time.monotonic()
        for pods in self.namespace.api.follow(f"{self.namespace.path}/pods?"):
            now = time.monotonic()
            self.byte_seconds += size * (now - since)
            live = (
                each for each in pods.values() if each["status"]["phase"] in ("Pending", "Running")
            )
            size, since = sum(booked(live).values()), now


def timed(name, share, gib, seconds, node):
    """A pod that holds so much for so long."""
    script = f"gpu-hold {gib}Gi | {{ read held; sleep {seconds}; kill $(pidof gpu-hold); }}"
    app = container(command=["sh", "-c", script])
    return pod(name, share, node=node, containers=[app], restartPolicy="Never")


def bill(since, *flags):
    flags = [f"--prometheus={URL}", f"--since={since}", "-ojson", *flags]
    return json.loads(cluster("on", "control", TRANCHE, "usage", *flags).stdout)


@pytest.mark.slow
def test_the_bill_is_within_one_percent_of_a_known_schedule(kubernetes, team, tmp_path):
    team.join("vision")
    team.apply(team_quota("vision", "100%"))
    with running_prometheus(kubernetes, tmp_path, "10s"):
        since = time.strftime("%FT%TZ", time.gmtime(time.time() + 11))
        time.sleep(11)
        seen = Bookings(team)
        # Their ends are spread over the time between two measurements.
        lives = [100 + number / 4 for number in range(8)]
        for number, life in enumerate(lives):
            team.apply(timed(f"long{number}", "6Gi", 4, life, f"node{1 + number % 2}"))
            time.sleep(0.2)
        short = wrapped("Job", timed("short", "2Gi", 1, 3, "node2"))
        short["spec"] |= {"completions": 6, "parallelism": 2}
        team.apply(short)
        until(lambda: team.phase("long0") == "Running")
        time.sleep(10)
        team.resize("long0", "5Gi")
        team.resize("long3", "20Gi")
        time.sleep(5)
        Node(kubernetes).replace_agent()
        team.kubectl("wait", "--for=condition=Complete", "job/short", "--timeout=60s")
        send_signal(Node(kubernetes, "node2").agent(), "KILL", "agent")
        kubernetes.kubectl("delete", "pod", leader(kubernetes)["metadata"]["name"])
        team.resize("long1", "12Gi")
        until(
            lambda: {each["status"]["phase"] for each in team.pods().values()} == {"Succeeded"}, 120
        )
        settle(kubernetes)
        time.sleep(12)
        report = bill(since)
        by_workload = {row["name"]: row for row in bill(since, "--by=workload")["rows"]}

    (row,) = (row for row in report["rows"] if row["name"] == "vision")
    used_by_short = 6 * 3 * (GIB + CONTEXT)
    used = sum(lives) * (4 * GIB + CONTEXT) + used_by_short
    print(
        "booked",
        row["bookedByteSeconds"] / seen.byte_seconds,
        "used",
        row["usedByteSeconds"] / used,
    )
    assert row["bookedByteSeconds"] == pytest.approx(seen.byte_seconds, rel=0.01)
    assert row["usedByteSeconds"] == pytest.approx(used, rel=0.01)
    assert row["burstByteSeconds"] == 0
    # Use is measured every 2 s, so a pod of 3 s counts for 2 s or for 4.
    short = by_workload[f"{team.name}/job/short"]
    assert short["usedByteSeconds"] == pytest.approx(used_by_short, rel=0.35)


@pytest.mark.slow
def test_a_viewer_sees_use_and_a_finished_pods_peak_at_the_cost_of_few_writes(kubernetes, team):
    greedy = container(command=["sh", "-c", "gpu-hold 5Gi; exec gpu-hold 1Gi"])
    team.apply(
        pod("steady", "4Gi", containers=[greedy]),
        wrapped("Job", timed("train", "20Gi", 2, 3, "node1")),
    )
    viewer = team.viewer()

    def look():
        return json.loads(team.tranche("top", "-ojson", *viewer).stdout)

    def finished_peaks():
        return [row["peakBytes"] for row in look()["finished"]]

    until(lambda: finished_peaks() == [2 * GIB + ROUNDED_CONTEXT], 30)
    until(lambda: team.condition("steady", USAGE))
    view = look()
    (pool,) = view["pools"]
    assert (pool["usedBytes"], pool["refusals"]) == (GIB + ROUNDED_CONTEXT, 1)
    advice = {row["workload"]: row for row in view["advice"]}
    assert advice["job/train"]["suggestedBytes"] < 4 * GIB
    assert "hit its limit" in team.tranche("why", "steady", *viewer, check=False).stdout

    # Neither time, nor a new agent with a damaged file, writes to a pod whose use is steady.
    before = team.get("pod", "steady")
    began = time.monotonic()
    node = Node(kubernetes, team.get("pod", "steady")["spec"]["nodeName"])
    send_signal(node.agent(), "STOP", "agent")
    node.shell(f"test -s {STATE}/usage.json && truncate -s 50 {STATE}/usage.json")
    send_signal(node.agent(), "KILL", "agent")
    time.sleep(70 - (time.monotonic() - began))
    settle(kubernetes)
    assert team.get("pod", "steady") == before
    assert json.loads(node.shell(f"cat {STATE}/usage.json"))["version"] == 1
    assert finished_peaks() == [2 * GIB + ROUNDED_CONTEXT]

    cluster("on", "control", "sh", "-c", advice["pod/steady"]["how"])
    until(lambda: team.placed("steady") * MIB == advice["pod/steady"]["suggestedBytes"])
