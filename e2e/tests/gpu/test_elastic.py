"""Elastic PyTorch pods on a real card, of which the node offers only a part."""

import itertools
import os
import random
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.cluster import ours, pod, process_of
from harness.frameworks import framework_pod, says
from harness.node import Node
from support import GIB, MIB, until
from support.nvml import Peaks

SERVER_MIB = 8192


@pytest.fixture
def offer(kubernetes):
    """Reserves all but so many GiB of the card."""
    node = Node(kubernetes)
    whole = node.status()["cards"][0]["capacityBytes"]

    def reserve_all_but(gib):
        node.kubectl("annotate", f"tranche.dev/reserve={(whole - gib * GIB) // MIB}Mi")
        until(lambda: node.status()["cards"][0]["capacityBytes"] == gib * GIB)

    yield reserve_all_but
    node.kubectl("annotate", "tranche.dev/reserve-")
    until(lambda: node.status()["cards"][0]["capacityBytes"] == whole)


def server(name, image, *mode):
    program, limit = ("parked_server.py", str(SERVER_MIB), *mode), f"{SERVER_MIB}Mi"
    return framework_pod(name, "0", image, *program, annotations=ours(gpu_memory_limit=limit))


def first_answer(team, name):
    return until(lambda: says(team, name, r"^ready (\S+)"), 300)[0]


def ask(team, name):
    """Gives the server's answer, and the seconds that it took."""
    pattern = r"^answered (\S+) at (\S+)"
    before, pid = len(says(team, name, pattern)), process_of(team.get("pod", name))
    began = time.time()
    os.kill(pid, signal.SIGUSR1)
    answer, at = until(lambda: says(team, name, pattern)[before:], 120)[0]
    return answer, float(at) - began


def resident(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_nine_servers_of_8_gib_share_25(needs, card, team, image, offer):
    needs("torch")
    offer(25)
    size = str(SERVER_MIB)
    team.apply(framework_pod("never-moved", f"{size}Mi", image, "parked_server.py", size))
    expected = first_answer(team, "never-moved")
    team.kubectl("delete", "pod", "never-moved")
    names, before = [f"server-{number}" for number in range(9)], card.memory().used
    with Peaks(lambda: {"card": card.memory().used}) as peaks:
        team.apply(*(server(name, image) for name in names))
        assert [first_answer(team, name) for name in names] == [expected] * 9
        order = names * 5
        # With this seed, every server has left the three most recently used at least three times.
        random.Random(18).shuffle(order)
        wakes = {name: [] for name in names}
        for name in order:
            was_parked = team.is_parked(name)
            answer, seconds = ask(team, name)
            assert answer == expected
            if was_parked:
                wakes[name].append(seconds)
    times = [*itertools.chain(*wakes.values())]
    print(
        f"{len(times)} of 45 requests woke their server, and took {statistics.median(times):.1f} s"
    )
    print(
        f"  or at most {max(times):.1f} s. The card lost at most {(peaks['card'] - before) // MIB} MiB"
    )
    assert min(map(len, wakes.values())) >= 2 and max(times) <= 15
    assert peaks["card"] - before <= 25 * GIB
    assert {each["status"]["phase"] for each in team.pods().values()} == {"Running"}


def test_a_pod_with_no_limit_gets_its_whole_share_beside_them(needs, card, team, image, offer):
    needs("torch")
    offer(25)
    names = [f"server-{number}" for number in range(3)]
    team.apply(*(server(name, image) for name in names))
    answers = [first_answer(team, name) for name in names]
    pids = [process_of(team.get("pod", name)) for name in names]
    before, moments = {pid: resident(pid) for pid in pids}, {}

    def has_its_memory():
        happened = {
            "bound": "nodeName" in team.get("pod", "fixed")["spec"],
            "parking": any(resident(pid) > before[pid] + 32 * MIB for pid in pids),
            "parked": not card.processes().keys() >= set(pids),
            "held": "held 7168" in team.logs("fixed"),
        }
        for what in filter(happened.get, happened):
            moments.setdefault(what, time.monotonic())
        return happened["held"]

    team.api.call("POST", f"{team.path}/pods", pod("fixed", "8Gi", hold="7Gi"))
    until(has_its_memory, pause=0.02)
    print("a new pod:", {what: round(at - moments["bound"], 2) for what, at in moments.items()})
    parking = moments["parked"] - moments["parking"]

    team.kubectl("delete", "pod", "fixed")
    team.apply(pod("fixed", "8Gi", hold="0"))
    team.held("fixed")
    for name, expected in zip(names, answers, strict=True):
        with ThreadPoolExecutor() as threads:
            answer = threads.submit(ask, team, name)
            # Its first process has a context, and this one needs another.
            taken = team.run_in("fixed", "timeout", "3", "gpu-hold", "6656Mi")
        assert taken.stdout.startswith("held 6656 of 8192"), taken.stderr
        assert answer.result()[0] == expected
    assert moments["held"] - moments["bound"] <= 2 + parking


def test_two_busy_pods_that_do_not_fit_together_keep_the_card_at_work(needs, team, image, offer):
    needs("torch")
    offer(12)

    def steps(name):
        return [float(at) for at in says(team, name, r"^worked at (\S+)")]

    def turns():
        """When each turn but the first began."""
        everyone = sorted((at, name) for name in "ab" for at in steps(name))
        return [at for (_, last), (at, name) in itertools.pairwise(everyone) if name != last]

    team.apply(*(server(name, image, "busy") for name in "ab"))
    # Each pod's first turn is short, since the agent has yet to time a parking.
    *_, began, _, ended = until(lambda: len(found := turns()) >= 4 and found[:4], 600, 2)
    step = statistics.median(after - before for before, after in itertools.pairwise(steps("a")))
    counts = [sum(began <= at < ended for at in steps(name)) for name in "ab"]
    useful = sum(counts) * step / (ended - began)
    print(f"in {ended - began:.0f} s they took {counts} steps, and the card worked {useful:.0%}")
    assert useful >= 0.85 and min(counts) >= max(counts) / 2
