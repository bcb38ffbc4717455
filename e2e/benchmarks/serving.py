"""Three pods serve a model from one card beside a fourth that keeps running out of memory.

The same three programs, with no limits, take turns with them, before the fourth starts and beside it.
In both, the pods must make at least `TARGET` of those programs' tokens.
"""

import contextlib
import statistics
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
TURNS, SECONDS = 4, 2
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


def compare(title, bare, shared):
    """Prints the tokens a second of both kinds of server, and gives the ratio of their means."""
    rates = {"with no limits": [], "in pods": []}
    for turn in range(TURNS):
        for kind, addresses in list(zip(rates, (bare, shared), strict=True))[:: (-1) ** turn]:
            rates[kind].append(throughput(addresses))
    for kind, turns in rates.items():
        each = ", ".join(f"{rate:.0f}" for rate in turns)
        print(f"{title}, {kind}: {statistics.mean(turns):.0f} tokens a second ({each})")
    unlimited, limited = map(statistics.mean, rates.values())
    print(f"  ratio {limited / unlimited:.2f}, target {TARGET}")
    return limited / unlimited


def serve(team, card):
    image = load_image()
    team.apply(*(framework_pod(name, "4Gi", image, "model_server.py") for name in SERVERS))
    with unlimited_servers() as bare, Peaks(lambda: by_pod(card)) as peaks:
        until(lambda: all(says(team, name, "ready") for name in SERVERS), 180)
        shared = [f"{team.get('pod', name)['status']['podIP']}:8000" for name in SERVERS]
        ratios = [compare("alone", bare, shared)]
        team.apply(framework_pod("hog", "8Gi", image, "model_server.py"))
        until(lambda: says(team, "hog", "out of memory"))
        ratios.append(compare("beside the fourth", bare, shared))
        refusals = says(team, "hog", r"out of memory (\d+)")[-1]

    print(f"no request failed, and the fourth ran out of memory {refusals} times")
    for name, share in {**dict.fromkeys(SERVERS, 4 * GIB), "hog": 8 * GIB}.items():
        peak = peaks[team.get("pod", name)["metadata"]["uid"]]
        print(f"  {name} held at most {peak // MIB} MiB of {share // MIB}")
        assert share / 2 < peak <= share and team.phase(name) == "Running"
    assert int(refusals) > 10
    assert min(ratios) >= TARGET, "the target was missed"


def main():
    with running_cluster("real"):
        serve(Namespace("serving").create(), Card())


def ask_all(addresses):
    end = time.monotonic() + SECONDS
    with ThreadPoolExecutor() as threads:
        print(sum(threads.map(lambda address: ask_until(end, address), addresses)))


if __name__ == "__main__":
    ask_all(sys.argv[1:]) if sys.argv[1:] else main()
