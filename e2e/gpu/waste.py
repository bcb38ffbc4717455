"""What each PyTorch allocator holds, and how fast it is, on GPT-2 with batches of changing shape.

The processes take turns, a step each, so that all meet the same noise. The first pass over the 70
batches includes growing the pool and cuDNN's planning for each shape; later ones repeat them.
"""

import os
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from support import LIBRARIES, MIB

STEPS, PASSES = 70, 3
CONFIGURATIONS = {
    "default": "",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "expandable_segments": "expandable_segments:True",
    "tranche": "",
    "tranche, with the cache": "",
}
CAPS = [1.005, 1.01, 1.02, 1.03, 1.05, 1.075, 1.1, 1.15, 1.2, 1.3, 1.4]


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
    process = subprocess.Popen([sys.executable, __file__, name], env=env, text=True, **pipes)

    def ask(line):
        print(line, file=process.stdin, flush=True)
        return [float(word) for word in process.stdout.readline().split()]

    return process, ask


def main():
    processes = {name: start(name) for name in CONFIGURATIONS}
    asks = {name: ask for name, (_, ask) in processes.items()}
    times, peaks = {name: [] for name in asks}, {}
    with ThreadPoolExecutor(len(asks)) as threads:
        # Loading the kernels is no part of an allocator's time.
        list(threads.map(lambda ask: ask(0), asks.values()))
        for turn in range(STEPS * PASSES):
            for name in random.Random(turn).sample(list(asks), len(asks)):
                times[name] += asks[name](turn % STEPS)
        peaks = {name: ask("peaks") for name, ask in asks.items()}
        live = min(live for _, live in peaks.values())

        def smallest_cap(ask):
            return next((cap for cap in CAPS if ask(f"cap {int(cap * live)}") == [1]), None)

        caps = dict(zip(asks, threads.map(smallest_cap, asks.values()), strict=True))
        holds = asks["tranche"](f"cap {int(1.03 * live)}") == [1]
    for process, _ in processes.values():
        process.communicate()

    def means(name):
        return [statistics.mean(part) for part in (times[name][:STEPS], times[name][STEPS:])]

    print(f"peak live {live / MIB:.0f} MiB; held / live, mean step of first and later passes, cap:")
    ratios = {
        name: [a / b for a, b in zip(means(name), means("default"), strict=True)] for name in asks
    }
    for name, (held, _) in peaks.items():
        steps = (
            f"{1e3 * t:6.1f} ms ({r:.3f})" for t, r in zip(means(name), ratios[name], strict=True)
        )
        print(f"  {name:24} {held / live:.3f}", *steps, f" {caps[name]}")
    assert peaks["tranche"][0] < peaks["expandable_segments"][0] and holds
    assert max(ratios["tranche"]) <= 1.01


if __name__ == "__main__":
    serve(sys.argv[1])
