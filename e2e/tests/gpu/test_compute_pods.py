"""Compute in pods, judged by throughput: weights, limits, the latency class, and the estimate of GPU time."""

import sys
import time

import pytest

from harness.cluster import send_signal, settle
from harness.load_pods import LoadPods
from harness.loads import KINDS, PROGRAM, Load, measure

BATCH = ["first", "second", "third"]


@pytest.fixture(scope="module")
def pods(needs, kubernetes, image):
    needs("torch")
    with LoadPods(kubernetes, image) as started:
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
@pytest.mark.parametrize(
    ("other", "weights"), [("four", (10, 10)), *(("second", (1, n)) for n in (1, 3, 9))], ids=str
)
def test_weights_give_their_ratio(pods, alone, kind, other, weights):
    weight = weights[1] // weights[0]
    with pods.annotated("compute_weight", first=weights[0], **{other: weights[1]}):
        light, heavy = pods.measure(first=kind, **{other: kind})
    together = (light + heavy) / alone[kind]
    print(f"1 to {weight}: ratio {heavy / light:.2f}, together {together:.3f}")
    assert heavy / light == pytest.approx(weight, rel=0.15 if other == "four" else 0.1)
    assert other == "four" or together >= 0.88


def test_the_least_and_the_greatest_weight_give_their_ratio(pods):
    """They need nearly the shortest slice and the longest."""
    with pods.annotated("compute_weight", first=1, second=100):
        light, heavy = pods.measure(10, first="graphs", second="graphs")
    print(f"1 to 100: ratio {heavy / light:.0f}")
    assert heavy / light == pytest.approx(100, rel=0.2)


def test_a_pod_that_has_the_card_is_as_fast_as_a_process_without_tranche(pods):
    with Load([sys.executable, PROGRAM]) as process:
        (full_rate,) = measure((process, "launches"))
    rates = pods.measure(first="launches")
    with pods.annotated("compute_weight", first=1):
        rates += pods.measure(first="launches")
    plain, weighted = (rate / full_rate for rate in rates)
    print(f"with no annotation on the card: {plain:.3f}, and with a weight of 1: {weighted:.3f}")
    assert min(plain, weighted) >= 0.98


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("percent", [20, 50, 80])
def test_a_limit_holds_on_an_idle_card(pods, alone, kind, percent):
    with pods.annotated("compute_limit", first=f"{percent}%"):
        (rate,) = pods.measure(first=kind)
    print(f"a limit of {percent}% gives {100 * rate / alone[kind]:.1f}%")
    assert 100 * rate / alone[kind] == pytest.approx(percent, abs=5)


@pytest.mark.parametrize("busy", [["first", "second"], ["first", "third"], BATCH], ids="+".join)
def test_three_limits_of_half_share_the_card_evenly(pods, alone, busy):
    with pods.annotated("compute_limit", **dict.fromkeys(BATCH, "50%")):
        # By then, the last test's pods no longer count as busy.
        time.sleep(1.5)
        rates = pods.measure(**dict.fromkeys(busy, "graphs"))
    percentages = [round(100 * rate / alone["graphs"], 1) for rate in rates]
    print(f"{len(busy)} busy pods get {percentages}%")
    assert percentages == pytest.approx([100 / len(busy)] * len(busy), abs=5)


@pytest.mark.parametrize(("percent", "expected"), [(80, 49), (50, 43)])
def test_a_pod_with_a_limit_keeps_its_weight_beside_one_with_none(pods, percent, expected):
    with pods.annotated("compute_limit", first=f"{percent}%"):
        limited, other = pods.measure(4, first="graphs", second="graphs")
    part = 100 * limited / (limited + other)
    print(f"with a limit of {percent}%, it does {part:.1f}% of the work")
    assert part == pytest.approx(expected, abs=5)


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
    ],
    ids=["weights", "processes", "limit"],
)
def test_the_estimate_of_gpu_time_is_within_ten_points(pods, alone, key, values, kinds):
    with pods.annotated(key, **values):
        assert all([*check_estimates(alone, kinds, *pods.estimated(40, **kinds))])


def test_a_limit_outlasts_the_agent_and_the_next_one_lifts_it(kubernetes, pods, alone):
    with pods.annotated("compute_limit", first="20%"):
        send_signal(pods.agent, "STOP", "agent")
        rates = pods.measure(first="graphs")
        send_signal(pods.agent, "KILL", "agent")
        rates += pods.measure(first="graphs")
        settle(kubernetes)
    time.sleep(1)
    rates += pods.measure(first="graphs")
    percentages = [round(100 * rate / alone["graphs"], 1) for rate in rates]
    print(f"with the agent stopped, killed, and back with no limit: {percentages}%")
    assert percentages == pytest.approx([20, 20, 100], abs=5)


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
        figures, parts = pods.estimated(20, **kinds)
        slower, kept = figures[0] / alone["requests"], sum(figures[1:]) / sum(before)
        print(f"{kind}: the 99th percentile is {alone['requests']:.1f} ms alone, {crowded:.1f}")
        print(f"  crowded, and {slower:.2f} of alone in the class. The others keep {kept:.3f}")
        verdicts += [slower <= 1.5, kept >= 0.95, *check_estimates(alone, kinds, figures, parts)]
    assert all(verdicts)
