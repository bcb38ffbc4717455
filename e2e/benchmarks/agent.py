"""What the agent costs a node with 100 pools, and what Tranche adds to a pod's start there.

With GPU=real it uses this machine's card, which must have 80 GiB.
"""

import json
import os
import re
import statistics
import time
from datetime import datetime
from pathlib import Path

from harness.api import Api, join_control_network
from harness.cluster import (
    AGENT,
    Namespace,
    container,
    metrics_of,
    pod,
    process_of,
    running_cluster,
)
from support import MIB, processor_time, until

GPU = os.environ.get("GPU", "simulated")
NODE = "node1" if GPU == "real" else "node2"
POOLS, TURNS, SECONDS = 100, 20, 40
STAGES = ["created", "admitted by the kubelet", "given its sandbox", "printing"]
PODS = "/api/v1/namespaces/many/pods"


def start_time(api, name, share):
    """From the request for a pod to each of STAGES, in milliseconds."""
    app = container(command=["echo", "started"])
    began = time.time()
    made = api.call(
        "POST", PODS, pod(name, share, node=NODE, containers=[app], restartPolicy="Never")
    )
    created, uid = time.time(), json.loads(made)["metadata"]["uid"]
    logs = api.state / NODE / "log/pods"
    line = until(
        lambda: "".join(log.read_text() for log in logs.glob(f"many_{name}_*/app/*")), 60, 0.3
    )
    until(lambda: json.loads(api.call("GET", f"{PODS}/{name}"))["status"]["phase"] == "Succeeded")
    folder = api.state / NODE / "lib/kubelet/pods" / uid
    admitted, ready = ((folder / entry).stat().st_mtime for entry in ("plugins", "etc-hosts"))
    api.call("DELETE", f"{PODS}/{name}")
    time.sleep(1)
    started = datetime.fromisoformat(line.split()[0]).timestamp()
    return [1000 * (moment - began) for moment in (created, admitted, ready, started)]


def processor_share(agent, pid):
    """It is scraped twice meanwhile."""
    before, began = processor_time(pid), time.monotonic()
    for _ in range(2):
        metrics_of(agent)
        time.sleep(SECONDS / 2)
    return (processor_time(pid) - before) / (time.monotonic() - began)


def main():
    join_control_network()
    api, team = Api(), Namespace("many").create()
    (agent,) = (
        Namespace("tranche-system")
        .pods("-l", AGENT, f"--field-selector=spec.nodeName={NODE}")
        .values()
    )
    pid = process_of(agent)
    # One of them takes and frees memory without end, when it is told to.
    script = "gpu-hold 64Mi & until [ -e /tmp/go ]; do sleep 1; done; while :; do timeout 1 gpu-hold 99Mi; sleep 0.3; done"
    team.apply(
        pod("restless", "2Gi", node=NODE, containers=[container(command=["sh", "-c", script])])
    )
    team.apply(*(pod(f"p{number}", "768Mi", "64Mi", node=NODE) for number in range(POOLS - 1)))

    def in_use():
        pods = team.get("gpunode", NODE)["status"].get("pods", [])
        return sum(use["grants"][0]["usedBytes"] > 0 for use in pods) == POOLS

    until(in_use, 600, pause=3)
    time.sleep(10)
    steady = processor_share(agent, pid)
    team.run_in("restless", "touch", "/tmp/go")
    changing = processor_share(agent, pid)
    team.run_in("restless", "killall", "-STOP", "timeout", "sleep")
    print(
        f"With {POOLS} pools the agent takes {steady:.2%} of a core, and {changing:.2%} while use changes"
    )

    times = {None: [], "1Gi": []}
    for turn in range(TURNS):
        for share in sorted(times, key=bool, reverse=turn % 2 == 0):
            times[share].append(start_time(api, f"t{turn}-{bool(share):d}", share))
    for at, stage in enumerate(STAGES):
        plain, shared = (statistics.median(start[at] for start in each) for each in times.values())
        print(
            f"A pod is {stage} after {plain:.0f} ms, or {shared:.0f} with a share: {shared / plain:.2f}"
        )
    low, added, high = statistics.quantiles(
        b[-1] - a[-1] for a, b in zip(*times.values(), strict=True)
    )
    print(f"Over {TURNS} pairs, a share adds {added:.0f} ms (quartiles {low:.0f} and {high:.0f})")

    status = Path(f"/proc/{pid}/status").read_text()
    mib = {name: int(kib) / 1024 for name, kib in re.findall(r"(\w+):\s+(\d+) kB", status)}
    usage = api.call("GET", f"/api/v1/nodes/{NODE}/proxy/metrics/resource")
    working = int(float(re.search(r'working_set_bytes{container="agent".*} (\S+)', usage)[1])) / MIB
    print(f"Its working set is {working:.1f} MiB, by the kubelet")
    print(f"It maps {mib['RssAnon']:.1f} MiB of its own and {mib['RssFile']:.1f} of files")
    assert max(steady, changing) < 0.01 and working < 30 and added < 100


with running_cluster(GPU):
    main()
