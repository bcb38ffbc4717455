"""Drains a queue of pods behind a quota, and counts the writes that the API server gets for it.

PODS sets the length of the queue.
"""

import os
import time

from benchmarks.requests import writes
from harness.cluster import OURS, Namespace, pod, quota
from harness.plane import running_plane
from support import until

PODS = int(os.environ.get("PODS", "1000"))
# How many of them the quota lets run at once.
RUNNING = 10
MOST_WRITES = 10


def time_to_place(team, name):
    began = time.monotonic()
    team.api.call("POST", f"{team.path}/pods", pod(name, "10Gi"))
    team.placed(name)
    return time.monotonic() - began


def drain(plane):
    """Ends each pod as soon as it has a node. Gives the writes, and another team's wait."""
    plane.install()
    team, rival = Namespace("team").create(), Namespace("rival").create()
    plane.stop_controllers()
    for number in range(2):
        plane.add_node(f"node-{number}", [80] * 8)
    plane.start_replica(0)
    plane.call("POST", f"{OURS}/namespaces/team/gpumemoryquotas", quota("q", f"{10 * RUNNING}Gi"))
    team.quota_shows("q", booked="0")

    def add(number):
        plane.call("POST", f"{team.path}/pods", pod(f"p{number}", "10Gi"))

    def end(name):
        plane.call("DELETE", f"{team.path}/pods/{name}", {"gracePeriodSeconds": 0})

    def running():
        return team.pods("--field-selector", "spec.nodeName!=")

    before = writes(plane)
    plane.each(add, range(PODS))
    until(lambda: team.get("gmq", "q")["status"]["waitingPods"] == PODS - RUNNING, 600, pause=1)
    # By then the pods have waited for long enough to have room held for them.
    time.sleep(10)
    end(next(iter(running())))
    waited = time_to_place(rival, "other")
    ended = 1
    while ended < PODS:
        for name in until(running, 120, pause=0.1):
            end(name)
            ended += 1
    made = writes(plane) - before
    # The benchmark's own.
    made.subtract({"POST pods": PODS + 1, "DELETE pods": PODS})
    return +made, waited


def main():
    began = time.monotonic()
    with running_plane("-draining") as plane:
        made, waited = drain(plane)
    each = made.total() / PODS
    print(f"{PODS} pods drained in {time.monotonic() - began:.0f} s, at {each:.2f} writes each")
    print(f"Writes: {dict(made.most_common())}")
    print(f"After one of them ended, another team's pod was placed in {waited:.1f} s")
    assert made["POST pods/binding"] >= PODS and each <= MOST_WRITES


main()
