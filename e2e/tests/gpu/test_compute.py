"""Compute weights and limits under `tranche run`, judged by throughput."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

from harness.loads import KINDS, PROGRAM, Load, measure
from support import TRANCHE

JOBS = {
    "plain": ([], 1),
    **{f"weight {n}": ([f"--compute-weight={n}"], 1) for n in (10, 30, 90)},
    **{f"limit {n}": ([f"--compute-limit={n}%"], 1) for n in (20, 50, 80)},
    "four": (["--compute-weight=10"], 4),
}


@pytest.fixture(scope="module")
def jobs(needs):
    """They all start at once, and are idle until they are measured."""
    needs("torch")
    with contextlib.ExitStack() as running:
        started = {}
        for name, (flags, count) in JOBS.items():
            command = [TRANCHE, "run", "--memory=6Gi", *flags, sys.executable, PROGRAM, str(count)]
            started[name] = running.enter_context(Load(command))
        measure(*((load, "launches") for load in started.values()), seconds=0.1)
        yield started


@pytest.fixture(scope="module", params=KINDS)
def rates(request, jobs):
    """Gives what the named jobs get together, as parts of what one gets alone."""

    def of(*names):
        return measure(*((jobs[name], request.param) for name in names))

    (alone,) = of("plain")
    return lambda *names: [rate / alone for rate in of(*names)]


@pytest.mark.parametrize("ratio", [1, 3, 9])
def test_weights_give_their_ratio_and_lose_little(rates, ratio):
    """The idle jobs with limits are paused all the while, which must not cut these two's slices short."""
    light, heavy = rates("plain", f"weight {10 * ratio}")
    print(f"1 to {ratio}: ratio {heavy / light:.2f}, together {light + heavy:.3f}")
    assert heavy / light == pytest.approx(ratio, rel=0.1) and light + heavy >= 0.88


def test_four_processes_get_what_one_gets(rates):
    one, four = rates("plain", "four")
    print(f"four processes over one: {four / one:.2f}, together {one + four:.3f}")
    assert four / one == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("percent", [20, 50, 80])
def test_a_limit_holds_on_an_idle_card(rates, percent):
    (rate,) = rates(f"limit {percent}")
    print(f"a limit of {percent}% gives {100 * rate:.1f}%")
    assert 100 * rate == pytest.approx(percent, abs=5)


def test_a_job_with_a_weight_is_as_fast_alone_as_any(rates):
    (rate,) = rates("weight 30")
    print(f"alone with a weight: {rate:.3f}")
    assert rate >= 0.98


def test_a_job_that_is_killed_while_it_is_paused_holds_nobody_up(jobs):
    (before,) = measure((jobs["plain"], "launches"), seconds=0.6)
    command = ["setsid", TRANCHE, "run", "--compute-limit=1%", sys.executable, PROGRAM]
    with Load(command) as victim:
        assert victim.read() == "ready\n"
        print("launches 0 1e12", file=victim.stdin, flush=True)
        time.sleep(1)
        os.killpg(victim.pid, signal.SIGKILL)
    assert measure((jobs["plain"], "launches"), seconds=0.6)[0] >= 0.95 * before


def test_the_self_test_finds_that_both_work():
    said = subprocess.check_output([TRANCHE, "self-test"], text=True)
    assert "Compute weights and limits work too" in said, said
