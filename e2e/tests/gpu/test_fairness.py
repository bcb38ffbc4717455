"""Three JAX processes get the same amount under `tranche run`, whichever starts first."""

import contextlib
import subprocess
import sys

from support import MIB, TRANCHE

PROGRAM = """
import jax, os, sys
jax.numpy.ones(1).block_until_ready()
print(os.getpid(), flush=True)
sys.stdin.read()
"""


def amounts(card, in_turn):
    """What NVML says that each holds. JAX's own figure is what it wanted, not what it got."""
    command = [TRANCHE, "run", "--memory", "30%", "--gpu", "0", "--", sys.executable, "-c", PROGRAM]
    with contextlib.ExitStack() as running:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started = (running.enter_context(subprocess.Popen(command, **pipes)) for _ in range(3))
        pids = [int(p.stdout.readline()) for p in (started if in_turn else list(started))]
        return [card.processes()[pid] // MIB for pid in pids]


def test_each_gets_the_same_in_any_order(needs, card):
    needs("jax")
    memory = card.memory()
    limit = (memory.total - memory.reserved) * 3 // 10 // MIB
    in_turn, at_once = amounts(card, True), amounts(card, False)
    print(f"three JAX processes under --memory 30% ({limit} MiB) hold, in MiB by NVML:")
    print(f"  started in turn {in_turn}, started at once {at_once}")
    assert len({*in_turn, *at_once}) == 1 and limit / 2 < in_turn[0] <= limit
