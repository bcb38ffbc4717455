"""Each way to take memory stops at the limit, by the card's own figure."""

import subprocess
import sys

import pytest

from gpu.routes import ROUTES
from support import MIB, TRANCHE, until
from support.nvml import Peaks

LIMIT = 4096 * MIB


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_fills_the_limit_and_no_more_and_gives_it_back(card, route):
    until(lambda: card.memory().used < 8 * MIB, 20)
    program = [sys.executable, "-m", "gpu.routes", route]
    command = [TRANCHE, "run", "--memory=4096Mi", "--gpu=0", *program]
    pipes = {stream: subprocess.PIPE for stream in ("stdin", "stdout", "stderr")}
    at_steps = 0
    with (
        Peaks(lambda: {"card": card.memory().used}) as peaks,
        subprocess.Popen(command, text=True, bufsize=1, **pipes) as child,
    ):
        while child.stdout.readline():
            at_steps = max(at_steps, card.memory().used)
            if at_steps > 2 * LIMIT:
                child.kill()
                break
            child.stdin.write("\n")
        errors = child.stderr.read()
    peak = max(peaks["card"], at_steps)
    print(f"{at_steps / MIB:.1f} MiB when full, {peak / MIB:.1f} at most")
    assert peak <= LIMIT
    assert child.returncode == 0, errors
    least = {"context_alone": 100 * MIB, "plain": LIMIT - 16 * MIB}.get(route, LIMIT * 3 // 4)
    assert at_steps >= least
