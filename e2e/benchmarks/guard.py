"""What the guard costs: the same work with it and without it, in turns, in one run.

Each time is the median over the turns, and the ratio is the median of the turns' own ratios. The
interval is the sign test's, at about 95%. A target is missed when the whole interval is above it.
"""

import ctypes
import math
import os
import subprocess
import sys
import tempfile
import time
from ctypes import byref, c_void_p
from pathlib import Path
from statistics import median

from gpu.cuda_routes import PTX
from support import ROOT, TRANCHE
from support.cuda import Cuda
from support.nvml import Card

START_UP = """
import time
from support.cuda import Cuda
began = time.perf_counter()
Cuda()
print(time.perf_counter() - began)
"""


def compare(title, measure, turns, target):
    """`measure` takes whether to use the guard, and gives seconds. Gives whether the guard keeps
    within `target` times the bare time."""
    pairs = []
    for turn in range(turns):
        step = 1 if turn % 2 else -1
        pairs.append([measure(guarded) for guarded in (False, True)[::step]][::step])
    ratios = sorted(with_it / without for without, with_it in pairs)
    edge = max(0, math.floor(turns / 2 - math.sqrt(turns)))
    without, with_it = (median(column) * 1e6 for column in zip(*pairs, strict=True))
    met = ratios[edge] <= target
    print(
        f"  {title:32}{without:12.2f} us bare{with_it:12.2f} us guarded  ratio {median(ratios):.3f}"
        f" ({ratios[edge]:.3f} to {ratios[-1 - edge]:.3f}, {turns} turns)"
        f"  target {target:.3f}{'' if met else ', MISSED'}"
    )
    return met


def in_new_processes(preload):
    """This process is outside the pool, whose guard would put itself back into a bare child."""
    envs = {True: {**os.environ, "LD_PRELOAD": preload}, False: dict(os.environ)}
    query = [sys.executable, "-c", "from support.nvml import Card; print(Card().memory().total)"]
    limited, bare = (int(subprocess.check_output(query, env=envs[on])) for on in (True, False))
    assert limited < bare, "the variable does not decide whether a process is guarded"

    def plain(guarded):
        began = time.perf_counter()
        os.waitpid(os.posix_spawn("/bin/true", ["true"], envs[guarded]), 0)
        return time.perf_counter() - began

    def start_up(guarded, copies=1):
        command, options = [sys.executable, "-c", START_UP], {"stdout": subprocess.PIPE}
        running = [subprocess.Popen(command, env=envs[guarded], **options) for _ in range(copies)]
        return max(float(process.communicate()[0]) for process in running)

    # Keeps the card initialised between processes, as the agent does on a node.
    Card()
    return [
        compare("a process that uses no GPU", plain, 3000, 1.03),
        compare("CUDA start-up", start_up, 100, 1.02),
        compare("the same, slowest of 32 at once", lambda guarded: start_up(guarded, 32), 6, 1.02),
    ]


def in_this_process(loops):
    import torch

    cuda, switch = Cuda(), ctypes.c_int.in_dll(loops, "guarded")

    def timed(work, times):
        def measure(guarded):
            switch.value, began = guarded, time.perf_counter()
            assert not work(times)
            cuda.must("cuCtxSynchronize")
            return (time.perf_counter() - began) / times

        return measure

    # The switch must really decide whether the guard sees a call.
    card = Card()
    totals = [setattr(switch, "value", on) or card.memory().total for on in (False, True)]
    assert totals[0] > totals[1]

    module, kernel, api = c_void_p(), c_void_p(), cuda.api
    cuda.must("cuModuleLoadData", byref(module), PTX + b".visible .entry k() { ret; }")
    cuda.must("cuModuleGetFunction", byref(kernel), module, b"k")
    launch = timed(lambda n: loops.launch(api.cuLaunchKernel, kernel, n), 1000)
    allocate = timed(lambda n: loops.allocate_and_free(api.cuMemAlloc_v2, api.cuMemFree_v2, n), 20)
    sizes = timed(lambda n: loops.ask_for_sizes(api.cuMemGetInfo_v2, n), 200)
    met = [
        compare("cuMemGetInfo", sizes, 500, 1.05),
        compare("kernel launch", launch, 500, 1.01),
        compare("allocating and freeing 64 MiB", allocate, 1000, 1.03),
    ]

    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 12).cuda()
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(16, 1024, 768).cuda()

    def step(_):
        with torch.autocast("cuda", torch.bfloat16):
            model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    switch.value = True
    step(1), step(1)
    return [*met, compare("PyTorch training step", timed(step, 1), 50, 1.01)]


def main():
    limited = [TRANCHE, "run", "--memory=90%", "--gpu=0"]
    with tempfile.TemporaryDirectory(dir=ROOT / ".cache") as folder:
        loops, source = f"{folder}/timings.so", Path(__file__).with_name("timings.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", loops], check=True)
        command = [*limited, sys.executable, "-um", "benchmarks.guard", loops]
        met = [subprocess.call(command, env={**os.environ, "LD_PRELOAD": loops}) == 0]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*limited, "sh", "-c", 'echo "$LD_PRELOAD"; cat'], **pipes) as pool:
        return met + in_new_processes(pool.stdout.readline().strip())


if __name__ == "__main__":
    sys.exit(not all(in_this_process(ctypes.CDLL(sys.argv[1])) if sys.argv[1:] else main()))
