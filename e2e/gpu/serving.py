"""Three pods serve a model from one card beside a fourth that keeps running out of memory.

The same three programs, with no limits, take turns with them.
"""

import contextlib
import re
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from gpu.pods import HERE, by_pod, framework_pod
from harness.cluster import Namespace, cluster, running_cluster
from support import GIB, MIB, ROOT, until
from support.nvml import Card, Peaks

SERVERS = ["first", "second", "third"]
TURNS, SECONDS = 3, 8


def ask_until(deadline, address):
    """Gives the tokens a second. A request that fails ends the check."""
    began, tokens = time.monotonic(), 0
    while time.monotonic() < deadline:
        with urllib.request.urlopen(f"http://{address}/", timeout=30) as answer:
            tokens += int(answer.read())
    return tokens / (time.monotonic() - began)


def throughput(addresses):
    """The pods can be reached only from inside the cluster."""
    return float(cluster("on", "control", sys.executable, "-m", "gpu.serving", *addresses).stdout)


@contextlib.contextmanager
def unlimited_servers():
    on = [ROOT / "e2e/cluster", "on", "control", sys.executable, HERE / "model_server.py"]
    ports = ["8001", "8002", "8003"]
    servers = [subprocess.Popen([*on, port], stdout=subprocess.PIPE, text=True) for port in ports]
    try:
        assert [server.stdout.readline() for server in servers] == ["ready\n"] * 3
        yield [f"127.0.0.1:{port}" for port in ports]
    finally:
        for server in servers:
            server.kill()


def serve(team, card):
    def says(name, text):
        assert team.phase(name) != "Failed", team.logs(name)
        return re.findall(text, team.logs(name))

    team.apply(*(framework_pod(name, "4Gi", "model_server.py") for name in SERVERS))
    with unlimited_servers() as bare, Peaks(lambda: by_pod(card)) as peaks:
        until(lambda: all(says(name, "ready") for name in SERVERS), 180)
        shared = [f"{team.get('pod', name)['status']['podIP']}:8000" for name in SERVERS]
        turns = [(throughput(bare), throughput(shared)) for _ in range(TURNS)]
        team.apply(framework_pod("hog", "8Gi", "model_server.py"))
        until(lambda: says("hog", "out of memory"))
        crowded = [throughput(shared) for _ in range(TURNS)]
        refusals = says("hog", r"out of memory (\d+)")[-1]

    unlimited, limited = zip(*turns, strict=True)
    rows = {"no limits": unlimited, "in pods": limited, "in pods, beside the fourth": crowded}
    for title, rates in rows.items():
        each = ", ".join(f"{rate:.0f}" for rate in rates)
        print(f"{title}: {sum(rates) / TURNS:.0f} tokens a second ({each})", end="")
        print(f", ratio {sum(rates) / sum(unlimited):.2f}")
    print(f"no request failed, and the fourth ran out of memory {refusals} times")
    for name, share in {**dict.fromkeys(SERVERS, 4 * GIB), "hog": 8 * GIB}.items():
        peak = peaks[team.get("pod", name)["metadata"]["uid"]]
        print(f"  {name} held at most {peak // MIB} MiB of {share // MIB}")
        assert share / 2 < peak <= share and team.phase(name) == "Running"
    assert int(refusals) > 10


def main():
    with running_cluster("real"):
        serve(Namespace("serving").create(), Card())


if __name__ == "__main__":
    end = time.monotonic() + SECONDS
    with ThreadPoolExecutor() as threads:
        print(sum(threads.map(lambda address: ask_until(end, address), sys.argv[1:])))
