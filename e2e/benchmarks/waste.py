"""What each PyTorch allocator holds, and how fast it is, on GPT-2 with batches of changing shape.

Tranche and PyTorch's default take turns, a step each, so that both meet the same noise. The first
pass over the 70 batches includes growing, and cuDNN's planning for each shape; the second does not.
"""

import bisect
import os
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from support import LIBRARIES, MIB

STEPS = 70
CONFIGURATIONS = {
    "default": "",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "expandable_segments": "expandable_segments:True",
    "tranche": "",
    "tranche, with the cache": "",
}
CAPS = [1.005, 1.01, 1.02, 1.03, 1.05, 1.1, 1.2]


def serve(name):
    """Runs each line of its input: a step's number, `peaks`, or `cap BYTES`."""
    sys.path.append(str(LIBRARIES / "python"))
    import tranche

    if "tranche" in name:
        tranche.install("torch", torch_cache="cache" in name)
    import torch
    import transformers

    chance = random.Random(0)
    shapes = [(chance.randint(2, 8), chance.randint(64, 1024)) for _ in range(STEPS)]
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(number):
        tokens = torch.randint(50257, shapes[number], device="cuda")
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def survives(cap):
        optimiser.zero_grad()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        if "tranche" in name:
            tranche.set_limit(cap)
        else:
            torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
        try:
            for number in range(STEPS):
                step(number)
        except torch.OutOfMemoryError:
            return False
        # CUDA's pool is capped only in what is live.
        return torch.cuda.max_memory_reserved() <= cap + 2 * MIB

    for line in sys.stdin:
        if line == "peaks\n":
            print(torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated(), flush=True)
        elif line.startswith("cap"):
            print(int(survives(int(line.split()[1]))), flush=True)
        else:
            print(step(int(line)), flush=True)


def start(name):
    env = {
        **os.environ,
        "PYTORCH_ALLOC_CONF": CONFIGURATIONS[name],
        "TRANSFORMERS_VERBOSITY": "error",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-m", "benchmarks.waste", name]
    process = subprocess.Popen(command, env=env, text=True, **pipes)

    def ask(line):
        print(line, file=process.stdin, flush=True)
        return [float(word) for word in process.stdout.readline().split()]

    return process, ask


def main():
    processes = {name: start(name) for name in CONFIGURATIONS}
    asks = {name: ask for name, (_, ask) in processes.items()}
    times = {"tranche": [], "default": []}
    with ThreadPoolExecutor(len(asks)) as threads:
        # Loading the kernels is no part of an allocator's time.
        list(threads.map(lambda ask: ask(0), asks.values()))
        for turn in range(2 * STEPS):
            for name in sorted(times, reverse=turn % 2):
                times[name] += asks[name](turn % STEPS)
        ratios = []
        for title, part in (("first", slice(STEPS)), ("second", slice(STEPS, None))):
            ours, default = (1e3 * statistics.mean(each[part]) for each in times.values())
            ratios.append(ours / default)
            print(
                f"mean step of the {title} pass: {ours:.1f} ms, by default {default:.1f} ms", end=""
            )
            print(f"; ratio {ratios[-1]:.3f}")
        live = int(asks["default"]("peaks")[1])
        print(
            f"peak live {live // MIB} MiB. Over that, the peak held and the smallest cap survived:"
        )

        def measure(name):
            ask = asks[name]
            for number in range(0 if name in times else STEPS):
                ask(number)
            held = ask("peaks")[0] / live
            caps = [cap for cap in CAPS if cap < held] + [round(held + 0.0005, 3)]
            first = bisect.bisect(caps, 0, key=lambda cap: ask(f"cap {int(cap * live)}")[0])
            print(f"  {name:24} {held:.3f}  {[*caps, 'none'][first]}")
            return held

        held = dict(zip(asks, threads.map(measure, asks), strict=True))
    holds = asks["tranche"](f"cap {int(1.03 * live)}") == [1]
    print(f"Tranche completes under a cap of 1.03: {holds}")
    for process, _ in processes.values():
        process.communicate()
    assert held["tranche"] < held["expandable_segments"] and holds and max(ratios) <= 1.01


if __name__ == "__main__":
    serve(sys.argv[1]) if sys.argv[1:] else main()
