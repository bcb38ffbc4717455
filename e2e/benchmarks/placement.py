"""Binds plain pods and then pods with shares, each on a new control plane, and compares the rates.

NODES and PODS set the size.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from harness.api import counters
from harness.cluster import booked, pod, quota
from harness.plane import NAMESPACE, Plane, run
from support import GIB, MIB, ROOT, until

NODES, PODS = int(os.environ.get("NODES", "1000")), int(os.environ.get("PODS", "10000"))
TEAMS = [f"team{number}" for number in range(10)]
STATE = Path(os.environ.get("CLUSTER_DIR", ROOT / ".cache/scale-cluster"))
OURS = "/apis/tranche.dev/v1alpha1"
LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"


def add_node(plane, number):
    name = f"node-{number}"
    sizes = {"cpu": "96", "memory": "1Ti", "pods": "110", "tranche.dev/slices": "2560"}
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
    status = {"capacity": sizes, "allocatable": sizes}
    plane.call("POST", "/api/v1/nodes", {"metadata": metadata, "status": status})
    plane.call("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})
    kind = {"apiVersion": "tranche.dev/v1alpha1", "kind": "GpuNode"}
    plane.call("POST", f"{OURS}/gpunodes", {**kind, "metadata": {"name": name}, "spec": {}})
    card = {"model": "NVIDIA H100 80GB HBM3", "totalBytes": 80 * GIB, "capacityBytes": 80 * GIB}
    cards = [{**card, "uuid": f"GPU-{number:08}-0000-0000-0000-{it:012}"} for it in range(8)]
    ready = {"type": "Ready", "status": "True", "reason": "Ready", "message": ""}
    ready["lastTransitionTime"] = "2000-01-01T00:00:00Z"
    status = {"cards": cards, "conditions": [ready]}
    plane.call("PATCH", f"{OURS}/gpunodes/{name}/status", {"status": status})


def add_pod(plane, number, shared, **spec):
    share = f"{random.Random(number).choice([2, 4, 8, 10, 16, 20, 24, 40])}Gi"
    each = pod(f"p{number}", share, **spec) if shared else pod(f"p{number}", schedulerName="plain")
    each["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "1", "memory": "1Gi"}}
    path = f"/api/v1/namespaces/{TEAMS[number % len(TEAMS)]}/pods"
    plane.call("POST", path, each)
    return f"{path}/p{number}"


def requests(plane):
    """How many requests the API server has had, by verb and resource."""
    found = Counter()
    for it, count in counters(plane.call("GET", "/metrics"), "apiserver_request_total"):
        found[f"{it['verb']} {it['resource']}/{it['subresource']}".rstrip("/")] += int(count)
    return found


def hand_over(plane):
    """How long after the leader is killed another replica places a pod."""
    plane.stop("scheduler0")
    path = add_pod(plane, PODS, True, schedulingGates=[{"name": "example.com/wait"}])
    plane.start_scheduler(0, elected=True)
    until(lambda: plane.terms(0) == 2)
    plane.start_operator(1)
    plane.start_scheduler(1, elected=True)
    time.sleep(15)
    began = time.monotonic()
    plane.stop("operator0", "scheduler0")
    plane.call("PATCH", path, {"spec": {"schedulingGates": None}})
    until(lambda: "nodeName" in json.loads(plane.call("GET", path))["spec"])
    return time.monotonic() - began


def measure(plane, shared):
    plane.install(TEAMS)
    plane.each(lambda number: add_node(plane, number), range(NODES))
    if shared:
        for team in TEAMS:
            plane.call("POST", f"{OURS}/namespaces/{team}/gpumemoryquotas", quota("q", "10%"))
        # The operator leads before there are pods, as it would if they came in a burst.
        lease = {"metadata": {"name": "tranche"}, "spec": {"holderIdentity": "host0_"}}
        plane.call("POST", LEASES, lease)
        plane.start_operator(0)
        until(lambda: plane.terms(0))
        trial = ["kubectl", "-n", TEAMS[0], "create", "--dry-run=server", "-f", "-"]
        text = json.dumps(pod("trial", "1Gi")).encode()
        until(
            lambda: (
                subprocess.run(trial, input=text, capture_output=True, check=False).returncode == 0
            )
        )
    plane.each(lambda number: add_pod(plane, number, shared), range(PODS))

    before = requests(plane)
    plane.start_scheduler(0, elected=False)
    first = until(lambda: plane.bound(0), 120, pause=0.5)
    began = time.monotonic()
    until(lambda: plane.bound(0) == PODS, 1800, pause=0.5)
    figures = {"rate": (PODS - first) / (time.monotonic() - began)}
    if shared:
        made = requests(plane) - before
        writes = ("POST", "PUT", "PATCH", "DELETE", "APPLY")
        figures["writes"] = {it: n for it, n in made.items() if it.startswith(writes)}
        taken = booked(json.loads(plane.call("GET", "/api/v1/pods"))["items"])
        assert max(taken.values()) <= 80 * GIB
        figures["memory"] = plane.peak_memory("operator0")
        figures["hand_over"] = hand_over(plane)
        figures["memory"] = max(figures["memory"], plane.peak_memory("operator1"))
    return figures


def on_a_new_plane(kind):
    scripts = ROOT / "e2e/harness/kubernetes"
    try:
        run(scripts / "up.sh", STATE, ROOT / ".cache/tools/bin", "0")
        return json.loads(
            run(STATE / "on", "control", sys.executable, "-m", "benchmarks.placement", kind)
        )
    finally:
        run(scripts / "down.sh", STATE)


def main():
    plain = on_a_new_plane("plain")
    print(f"{PODS} pods on {NODES} nodes. Plain: {plain['rate']:.0f} a second")
    ours = on_a_new_plane("shared")
    ratio = ours["rate"] / plain["rate"]
    print(f"With shares: {ours['rate']:.0f} a second, a ratio of {ratio:.2f}")
    print(f"Writes: {ours['writes']}")
    print(f"The operator's peak memory: {ours['memory'] // MIB} MiB")
    print(f"A new leader placed a pod {ours['hand_over']:.1f} s after the old one was killed")
    to_pods = sum(count for name, count in ours["writes"].items() if " pods" in name)
    assert ratio >= 0.8 and to_pods == PODS
    assert ours["memory"] < 200 * MIB and ours["hand_over"] < 20


if sys.argv[1:]:
    print(json.dumps(measure(Plane(STATE), sys.argv[1] == "shared")))
else:
    main()
