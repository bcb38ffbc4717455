"""What needs the agent: the latency class, small weights, and the estimate of each pod's GPU time."""

import contextlib
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import metrics_of, ours
from harness.frameworks import framework_pod
from harness.loads import PROGRAM, Load, measure
from harness.node import Node
from support import ROOT


@pytest.fixture
def start(needs, team, image):
    """Gives a load in a new pod. One that is no longer wanted may stay, since it is then idle."""
    needs("torch")
    with contextlib.ExitStack() as running:

        def in_pod(name, processes=1, **annotations):
            pod = framework_pod(name, "6Gi", image, annotations=ours(**annotations))
            pod["spec"]["containers"][0]["command"] = [sys.executable, "-c", "input()"]
            pod["spec"]["containers"][0]["stdin"] = True
            team.apply(pod)
            team.limited(name)
            execute = [ROOT / "e2e/cluster", "kubectl", "-n", team.name, "exec", "-i", name, "--"]
            return running.enter_context(Load([*execute, sys.executable, PROGRAM, str(processes)]))

        yield in_pod


@pytest.mark.parametrize("kind", ["launches", "graphs"])
def test_a_latency_pod_stays_fast_beside_three_busy_ones(start, kind):
    batch = [(start(f"batch-{number}"), kind) for number in range(3)]
    plain = start("plain"), "requests"
    (alone,) = measure(plain, seconds=9)
    crowded, *today = measure(plain, *batch, seconds=9)
    served, *kept = measure(
        (start("server", compute_class="latency"), "requests"), *batch, seconds=9
    )
    print(
        f"99th percentile: {alone:.1f} ms alone, {crowded:.1f} crowded, {served:.1f} in the class"
    )
    print(f"the others keep {sum(kept) / sum(today):.3f}")
    assert served <= 1.5 * alone and sum(kept) >= 0.95 * sum(today)


@pytest.mark.parametrize(("weight", "processes"), [(1, 1), (3, 1), (9, 1), (1, 4)])
def test_small_weights_give_their_ratio_and_the_estimate_follows(
    kubernetes, start, weight, processes
):
    work = [
        (start("first", compute_weight="1"), "launches"),
        (start("second", processes, compute_weight=str(weight)), "launches"),
    ]
    (alone,) = measure(work[0])
    measure(*work, seconds=0.1)
    with ThreadPoolExecutor() as threads:
        rates = threads.submit(measure, *work, seconds=30)
        time.sleep(28)
        metrics = metrics_of(Node(kubernetes).agent())
    first, second = rates.result()
    estimate = float(re.search(r'pod_gpu_time_ratio{.*pod="second".*} (.*)', metrics)[1])
    error = estimate - second / (first + second)
    print(
        f"ratio {second / first:.2f}, together {(first + second) / alone:.3f}; estimate {error:+.3f}"
    )
    assert second / first == pytest.approx(weight, rel=0.1 if processes == 1 else 0.15)
    assert first + second >= 0.88 * alone and abs(error) <= 0.1
