"""More JAX jobs than the card can hold all finish under `tranche run --wait`, with the same amount."""

import contextlib
import subprocess
import sys
from collections.abc import Callable

from support import MIB, TRANCHE
from support.nvml import Card, Peaks

# It prints what NVML says that it holds. JAX's own figure is what it wanted, not what it got.
PROGRAM = """
import jax, os, time
from support.nvml import Card
assert jax.devices()[0].platform == "gpu"
jax.numpy.ones(1).block_until_ready()
time.sleep(5)
print(Card().processes()[os.getpid()])
"""


def test_30_jobs_of_15_percent_all_finish(needs: Callable[..., None], card: Card) -> None:
    needs("jax")
    memory = card.memory()
    limit = (memory.total - memory.reserved) * 15 // 100 // MIB
    command = [
        TRANCHE,
        "run",
        "--memory=15%",
        "--gpu=0",
        "--wait=8m",
        sys.executable,
        "-c",
        PROGRAM,
    ]
    with Peaks(lambda: {"jobs": len(card.processes())}) as most, contextlib.ExitStack() as running:
        start = (subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(30))
        jobs = [running.enter_context(job) for job in start]
        printed = [job.communicate()[0] for job in jobs]
    assert [job.returncode for job in jobs] == [0] * 30
    amounts = {int(amount) // MIB for amount in printed}
    print(f"30 JAX jobs of 15% ({limit} MiB) held {amounts} MiB, at most {most['jobs']} at a time")
    assert len(amounts) == 1 and limit / 2 < min(amounts) <= limit and most["jobs"] == 6
