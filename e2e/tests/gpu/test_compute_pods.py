"""Compute in pods, judged by throughput: weights, limits, the latency class, and the estimate of GPU time."""

import contextlib
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import Namespace, metrics_of, ours
from harness.frameworks import framework_pod
from harness.loads import KINDS, PROGRAM, SETTLING, Load, measure
from harness.node import Node
from support import ROOT, until

BATCH = ["first", "second", "third"]


class Pods(contextlib.ExitStack):
    """Pods that each have a load, which is idle until it is measured."""

    def __init__(self, kubernetes, image):
        super().__init__()
        self.team, self.image, self.loads = Namespace("compute").create(), image, {}
        self.agent = Node(kubernetes).agent()
        self.callback(until, lambda: not self.team.pods())
        self.callback(self.team.delete)

    def start(self, name, processes=1, **annotations):
        pod = framework_pod(name, "6Gi", self.image, annotations=ours(**annotations))
        pod["spec"]["containers"][0] |= {"command": ["sleep", "1d"]}
        self.team.apply(pod)
        until(lambda: self.team.phase(name) == "Running")
        execute = [ROOT / "e2e/cluster", "kubectl", "-n", self.team.name, "exec", "-i", name, "--"]
        load = Load([*execute, sys.executable, PROGRAM, str(processes)])
        self.loads[name] = self.enter_context(load)

    def measure(self, seconds=2.1, **kinds):
        return measure(*((self.loads[name], kind) for name, kind in kinds.items()), seconds=seconds)

    @contextlib.contextmanager
    def annotated(self, key, **values):
        """Changes running pods."""

        def patch(name, value):
            change = {"metadata": {"annotations": ours(**{key: value})}}
            self.team.api.call("PATCH", f"{self.team.path}/pods/{name}", change)

        for name, value in values.items():
            patch(name, str(value))
        time.sleep(0.5)
        try:
            yield
        finally:
            for name in values:
                patch(name, None)

    def counted(self):
        """Waits for the counters of GPU time to move. Gives the time, and each pod's seconds."""

        def read():
            pattern = r'^tranche_gpu_seconds_total{.*workload="(?:[^"]*/)?(\w+)".*} (.*)'
            found = re.findall(pattern, metrics_of(self.agent), re.MULTILINE)
            return {name: float(seconds) for name, seconds in found}

        before = read()
        seconds = until(lambda: (now := read()) != before and now, 5, 0.02)
        return time.monotonic(), seconds

    def estimated(self, **kinds):
        """Gives the loads' figures, and each pod's part of the time by the counters."""
        with ThreadPoolExecutor() as threads:
            figures = threads.submit(self.measure, 11, **kinds)
            time.sleep(SETTLING + 2.5)
            began, before = self.counted()
            time.sleep(4.5)
            ended, after = self.counted()
        parts = [(after.get(name, 0) - before.get(name, 0)) / (ended - began) for name in kinds]
        return figures.result(), parts


@pytest.fixture(scope="module")
def pods(needs, kubernetes, image):
    needs("torch")
    with Pods(kubernetes, image) as started:
        for name in [*BATCH, "plain"]:
            started.start(name)
        started.start("four", 4)
        started.measure(0.1, **dict.fromkeys(started.loads, "launches"))
        yield started


@pytest.fixture(scope="module")
def alone(pods):
    """The full rate for each kind of batch work, and a server's 99th percentile."""
    rates = {kind: pods.measure(first=kind)[0] for kind in KINDS}
    return rates | {"requests": pods.measure(7, plain="requests")[0]}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("other", "weight"), [*(("second", n) for n in (1, 3, 9)), ("four", 1)])
def test_weights_give_their_ratio(pods, alone, kind, other, weight):
    with pods.annotated("compute_weight", first=1, **{other: weight}):
        light, heavy = pods.measure(first=kind, **{other: kind})
    together = (light + heavy) / alone[kind]
    print(f"1 to {weight}: ratio {heavy / light:.2f}, together {together:.3f}")
    assert heavy / light == pytest.approx(weight, rel=0.15 if other == "four" else 0.1)
    assert other == "four" or together >= 0.88


@pytest.mark.parametrize("percent", [20, 50, 80])
def test_a_limit_holds_on_an_idle_card(pods, alone, percent):
    with pods.annotated("compute_limit", first=f"{percent}%"):
        (rate,) = pods.measure(first="graphs")
    print(f"a limit of {percent}% gives {100 * rate / alone['graphs']:.1f}%")
    assert 100 * rate / alone["graphs"] == pytest.approx(percent, abs=5)


def check_estimates(alone, kinds, figures, parts):
    """A server works for what a request takes alone, and then rests for 15 ms. The figure of one that
    has to wait is its 99th percentile, so its part is only bounded."""
    for (name, kind), figure, part in zip(kinds.items(), figures, parts, strict=True):
        if kind == "requests":
            low, high = (alone[kind] / (each + 15) for each in (figure, alone[kind]))
        else:
            low = high = figure / alone[kind]
        print(f"{name} had {low:.3f} to {high:.3f} of the time, and is estimated at {part:.3f}")
        yield low - 0.1 <= part <= high + 0.1


@pytest.mark.parametrize(
    ("key", "values", "kinds"),
    [
        ("compute_weight", {"second": 90}, {"first": "launches", "second": "launches"}),
        ("compute_weight", {"four": 10}, {"first": "launches", "four": "launches"}),
        ("compute_limit", {"second": "30%"}, {"first": "launches", "second": "launches"}),
        ("compute_limit", {"first": "30%"}, {"first": "launches"}),
        ("compute_weight", {}, {"first": "launches", "plain": "requests"}),
        ("compute_weight", {"plain": 90}, {"first": "launches", "plain": "requests"}),
    ],
    ids=["weights", "processes", "limit", "limit alone", "server", "server with a weight"],
)
def test_the_estimate_of_gpu_time_is_within_ten_points(pods, alone, key, values, kinds):
    with pods.annotated(key, **values):
        assert all([*check_estimates(alone, kinds, *pods.estimated(**kinds))])


def test_a_latency_pod_stays_fast_beside_three_busy_ones(pods, alone):
    """It comes last, since the class cannot be taken off."""
    today = {
        kind: pods.measure(4, plain="requests", **dict.fromkeys(BATCH, kind)) for kind in KINDS
    }
    pods.start("server", compute_class="latency")
    pods.measure(0.1, server="requests")
    verdicts = []
    for kind, (crowded, *before) in today.items():
        kinds = {"server": "requests", **dict.fromkeys(BATCH, kind)}
        figures, parts = pods.estimated(**kinds)
        slower, kept = figures[0] / alone["requests"], sum(figures[1:]) / sum(before)
        print(f"{kind}: the 99th percentile is {alone['requests']:.1f} ms alone, {crowded:.1f}")
        print(f"  crowded, and {slower:.2f} of alone in the class. The others keep {kept:.3f}")
        verdicts += [slower <= 1.5, kept >= 0.95, *check_estimates(alone, kinds, figures, parts)]
    assert all(verdicts)
