"""Binds four kinds of pod, each on a new control plane, and compares the rates.

Plain pods ask for no device. Those with a device ask for one unit of an extended resource, as pods do
from NVIDIA's device plugin. The others have shares, by slices or by claims. NODES and PODS set the size.
"""

import json
import os
import random
import time
from collections import Counter
from enum import Enum

from benchmarks.requests import writes
from harness.cluster import OURS, Namespace, booked, pod, quota
from harness.plane import DRA, LEASES, add_slots, running_plane
from support import GIB, MIB, processor_time, until

NODES, PODS = int(os.environ.get("NODES", "1000")), int(os.environ.get("PODS", "10000"))
TEAMS = [f"team{number}" for number in range(10)]
DEVICE = "nvidia.com/gpu"
Kind = Enum("Kind", "PLAIN DEVICE SHARE CLAIM")


def add_pod(plane, number, kind, **spec):
    shared = kind in (Kind.SHARE, Kind.CLAIM)
    share = f"{random.Random(number).choice([2, 4, 8, 10, 16, 20, 24, 40])}Gi"
    each = pod(f"p{number}", share, **spec) if shared else pod(f"p{number}", schedulerName="plain")
    each["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "1", "memory": "1Gi"}}
    if kind is Kind.DEVICE:
        each["spec"]["containers"][0]["resources"]["limits"] = {DEVICE: "1"}
    path = f"/api/v1/namespaces/{TEAMS[number % len(TEAMS)]}/pods"
    made = json.loads(plane.call("POST", path, each))
    if kind is Kind.CLAIM:
        add_claim(plane, made["metadata"])
    return f"{path}/p{number}"


def add_claim(plane, metadata):
    """As Kubernetes' controller would, which has been stopped."""
    namespace, name = metadata["namespace"], metadata["name"]
    owner = {
        "apiVersion": "v1",
        "kind": "Pod",
        "name": name,
        "uid": metadata["uid"],
        "controller": True,
    }
    request = {"name": "slot", "exactly": {"deviceClassName": "tranche"}}
    claim = {
        "metadata": {"name": name, "ownerReferences": [owner]},
        "spec": {"devices": {"requests": [request]}},
    }
    plane.call("POST", f"{DRA}/namespaces/{namespace}/resourceclaims", claim)
    status = {"resourceClaimStatuses": [{"name": "tranche-0", "resourceClaimName": name}]}
    plane.call("PATCH", f"/api/v1/namespaces/{namespace}/pods/{name}/status", {"status": status})


def hand_over(plane):
    """How long after the leader is killed another replica places a pod."""
    plane.stop("scheduler0")
    path = add_pod(plane, PODS, Kind.SHARE, schedulingGates=[{"name": "example.com/wait"}])
    plane.start_scheduler(0, elected=True)
    until(lambda: plane.terms(0) == 2)
    plane.start_operator(1)
    plane.start_scheduler(1, elected=True)
    time.sleep(15)
    began = time.monotonic()
    plane.stop("operator0", "scheduler0")
    plane.call("PATCH", path, {"spec": {"schedulingGates": None}})
    until(lambda: "nodeName" in plane.read(path)["spec"])
    return time.monotonic() - began


def processor_times(plane):
    """The seconds that each program has run for."""
    pids = {name.rstrip("0"): process.pid for name, process in plane.processes.items()}
    for name in ("kube-apiserver", "etcd"):
        pids[name] = int((plane.state / f"control/{name}.pid").read_text())
    return Counter({name: processor_time(pid) for name, pid in pids.items()})


def measure(plane, kind):
    shared = kind in (Kind.SHARE, Kind.CLAIM)
    # Claims are so much slower that fewer will do.
    count = PODS // 10 if kind is Kind.CLAIM else PODS
    plane.install(
        "scheduler.qps=100000", f"delivery={'dra' if kind is Kind.CLAIM else 'device-plugin'}"
    )
    for team in TEAMS:
        Namespace(team).create()
    plane.stop_controllers()
    plane.each(lambda number: plane.add_node(f"node-{number}", [80] * 8), range(NODES))
    if kind is Kind.DEVICE:
        status = {"status": {"capacity": {DEVICE: "110"}, "allocatable": {DEVICE: "110"}}}
        paths = [f"/api/v1/nodes/node-{number}/status" for number in range(NODES)]
        plane.each(lambda path: plane.call("PATCH", path, status), paths)
    if kind is Kind.CLAIM:
        plane.each(lambda number: add_slots(plane, f"node-{number}"), range(NODES))
    if shared:
        for team in TEAMS:
            plane.call("POST", f"{OURS}/namespaces/{team}/gpumemoryquotas", quota("q", "10%"))
        # The operator leads before there are pods, as it would if they came in a burst.
        lease = {"metadata": {"name": "tranche"}, "spec": {"holderIdentity": "host0_"}}
        plane.call("POST", LEASES, lease)
        plane.start_operator(0)
        until(lambda: plane.terms(0))
    plane.each(lambda number: add_pod(plane, number, kind), range(count))

    before = writes(plane)
    plane.start_scheduler(0, elected=False)
    first = until(lambda: plane.bound(0), 120, pause=0.5)
    began, spent = time.monotonic(), processor_times(plane)
    until(lambda: plane.bound(0) == count, 1800, pause=0.5)
    figures = {"rate": (count - first) / (time.monotonic() - began)}
    spent = processor_times(plane) - spent
    each = (f"{name} {1000 * seconds / (count - first):.1f}" for name, seconds in spent.items())
    print(f"Milliseconds of processor time for each {kind.name.lower()} pod: {', '.join(each)}")
    if kind is Kind.SHARE:
        figures["writes"] = dict(writes(plane) - before)
        taken = booked(plane.read("/api/v1/pods")["items"])
        assert max(taken.values()) <= 80 * GIB
        figures["memory"] = plane.peak_memory("operator0")
        figures["hand_over"] = hand_over(plane)
        figures["memory"] = max(figures["memory"], plane.peak_memory("operator1"))
    return figures


def on_a_new_plane(kind):
    with running_plane("-bench") as plane:
        return measure(plane, kind)


def main():
    plain = on_a_new_plane(Kind.PLAIN)
    print(f"{PODS} pods on {NODES} nodes. Plain: {plain['rate']:.0f} a second")
    device = on_a_new_plane(Kind.DEVICE)
    print(f"With a device: {device['rate']:.0f} a second")
    ours = on_a_new_plane(Kind.SHARE)
    ratio = ours["rate"] / plain["rate"]
    print(f"With shares: {ours['rate']:.0f} a second")
    print(f"That is {ratio:.2f} of plain, and {ours['rate'] / device['rate']:.2f} of with a device")
    print(f"Writes: {ours['writes']}")
    print(f"The operator's peak memory: {ours['memory'] // MIB} MiB")
    print(f"A new leader placed a pod {ours['hand_over']:.1f} s after the old one was killed")
    claims = on_a_new_plane(Kind.CLAIM)["rate"]
    print(f"With DRA: {claims:.1f} a second, or {claims / ours['rate']:.2f} of the device plugin's")
    to_pods = sum(count for name, count in ours["writes"].items() if " pods" in name)
    assert to_pods == PODS and ours["memory"] < 200 * MIB and ours["hand_over"] < 20
    assert ratio >= 0.85, "pods with shares should be bound at 0.85 of the plain rate"


if __name__ == "__main__":
    main()
