"""Takes memory by each route until it is refused, and watches the card's own figure."""

import contextlib
import subprocess
import sys
from ctypes import c_size_t

from gpu import cuda_routes, graphics_routes
from support import GIB, MIB, TRANCHE, until
from support.cuda import Cuda
from support.nvml import Card, Peaks

LIMIT = 4096 * MIB
ROUTES = {route.__name__: route for route in cuda_routes.ROUTES + graphics_routes.ROUTES}


def take(name):
    """Runs under the limit. It stops after each piece, so that the card is seen at every step."""
    with contextlib.ExitStack() as undo:
        for _ in ROUTES[name](undo):
            print("piece", flush=True)
            input()
    cuda = Cuda()
    pointer = cuda.alloc(2 * GIB)
    assert pointer, "the memory did not come back"
    cuda.must("cuMemsetD8_v2", pointer, 1, c_size_t(2 * GIB))
    cuda.must("cuCtxSynchronize")


def watch(card, name):
    """Gives the most that the card lost at any time and between pieces, and what went wrong."""
    command = [TRANCHE, "run", "--memory=4096Mi", "--gpu=0", sys.executable, "-m", __name__, name]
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
    least = {"context_alone": 100 * MIB, "plain": LIMIT - 16 * MIB}.get(name, LIMIT * 3 // 4)
    faults = {
        "over the limit": peak > LIMIT,
        "stopped short": at_steps < least,
        f"failed: {errors.strip()[-300:]}": child.returncode != 0,
    }
    return peak, at_steps, [fault for fault, found in faults.items() if found]


def main():
    card, failed = Card(), []
    print(f"under {LIMIT // MIB} MiB, the card's own figure when full, and over the whole run:")
    for name in ROUTES:
        until(lambda: card.memory().used < 8 * MIB, 20)
        peak, at_steps, faults = watch(card, name)
        print(
            f"  {name:24}{at_steps / MIB:8.1f} MiB, {peak / MIB:6.1f} at most  {'; '.join(faults) or 'held, freed, went on'}"
        )
        failed += [name] if faults else []
    assert not failed, failed


if __name__ == "__main__":
    take(sys.argv[1])
