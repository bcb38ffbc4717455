"""Three pods serve a model from one card beside a fourth that keeps running out of memory.

The same three programs, with no limits, take turns with them. The pods must make at least `TARGET`
of those programs' tokens.
"""

import contextlib
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from harness.cluster import Namespace, cluster, running_cluster
from harness.frameworks import PROGRAMS, by_pod, framework_pod, load_image, says
from support import GIB, MIB, ROOT, until
from support.nvml import Card, Peaks

SERVERS = ["first", "second", "third"]
TURNS, SECONDS = 3, 8
# Turns of the same programs differ by up to 5%.
TARGET = 0.9


def ask_until(deadline, address):
    """Gives the tokens a second. A request that fails ends the check."""
    began, tokens = time.monotonic(), 0
    while time.monotonic() < deadline:
        with urllib.request.urlopen(f"http://{address}/", timeout=30) as answer:
            tokens += int(answer.read())
    return tokens / (time.monotonic() - began)


def throughput(addresses):
    """The pods can be reached only from inside the cluster."""
    return float(
        cluster("on", "control", sys.executable, "-m", "benchmarks.serving", *addresses).stdout
    )


@contextlib.contextmanager
def unlimited_servers():
    on = [ROOT / "e2e/cluster", "on", "control", sys.executable, PROGRAMS / "model_server.py"]
    ports = ["8001", "8002", "8003"]
    servers = [subprocess.Popen([*on, port], stdout=subprocess.PIPE, text=True) for port in ports]
    try:
        assert [server.stdout.readline() for server in servers] == ["ready\n"] * 3
        yield [f"127.0.0.1:{port}" for port in ports]
    finally:
        for server in servers:
            server.kill()


def serve(team, card):
    image = load_image()
    team.apply(*(framework_pod(name, "4Gi", image, "model_server.py") for name in SERVERS))
    with unlimited_servers() as bare, Peaks(lambda: by_pod(card)) as peaks:
        until(lambda: all(says(team, name, "ready") for name in SERVERS), 180)
        shared = [f"{team.get('pod', name)['status']['podIP']}:8000" for name in SERVERS]
        turns = [(throughput(bare), throughput(shared)) for _ in range(TURNS)]
        team.apply(framework_pod("hog", "8Gi", image, "model_server.py"))
        until(lambda: says(team, "hog", "out of memory"))
        crowded = [throughput(shared) for _ in range(TURNS)]
        refusals = says(team, "hog", r"out of memory (\d+)")[-1]

    unlimited, limited = zip(*turns, strict=True)
    rows = {"no limits": unlimited, "in pods": limited, "in pods, beside the fourth": crowded}
    for title, rates in rows.items():
        each = ", ".join(f"{rate:.0f}" for rate in rates)
        print(f"{title}: {sum(rates) / TURNS:.0f} tokens a second ({each})", end="")
        print(f", ratio {sum(rates) / sum(unlimited):.2f}, target {TARGET}")
    print(f"no request failed, and the fourth ran out of memory {refusals} times")
    for name, share in {**dict.fromkeys(SERVERS, 4 * GIB), "hog": 8 * GIB}.items():
        peak = peaks[team.get("pod", name)["metadata"]["uid"]]
        print(f"  {name} held at most {peak // MIB} MiB of {share // MIB}")
        assert share / 2 < peak <= share and team.phase(name) == "Running"
    assert int(refusals) > 10
    assert min(sum(limited), sum(crowded)) >= TARGET * sum(unlimited), "the target was missed"


def main():
    with running_cluster("real"):
        serve(Namespace("serving").create(), Card())


def ask_all(addresses):
    end = time.monotonic() + SECONDS
    with ThreadPoolExecutor() as threads:
        print(sum(threads.map(lambda address: ask_until(end, address), addresses)))


if __name__ == "__main__":
    ask_all(sys.argv[1:]) if sys.argv[1:] else main()
