"""Each PyTorch allocator on four workloads: its speed, what it holds, and its largest batch in 16Gi.

The allocators take turns, a step each, so that all meet the same noise. Only the first pass over a
workload's steps has to grow. A target is missed only by more than the noise of those turns.
Usage: waste.py [WORKLOAD...]
"""

import contextlib
import functools
import math
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from support import MIB, TRANCHE

# Each workload's usual batch, which takes about 10 GiB.
BATCHES = {"gpt2": 6, "checkpointing": 4, "generation": 256, "convolutions": 40}
SETTINGS = {
    "default": "",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "expandable_segments": "expandable_segments:True",
    "tranche": "",
}
MOST_WASTE = 1.02


def serve(workload):
    """Evaluates each line of its input, and prints the result."""
    import torch

    from benchmarks import workloads

    torch.set_default_device("cuda")
    # cuDNN would spend far longer on planning for each new length than the step takes.
    torch.backends.cuda.enable_cudnn_sdp(False)
    run = getattr(workloads, workload)()

    def step(number):
        start = time.perf_counter()
        run(number, BATCHES[workload])
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def fits(batch):
        # Only generation keeps anything from one step to the next.
        last = workloads.STEPS - 1
        try:
            for number in range(last + 1) if workload == "generation" else (1, 2, 3, last):
                run(number, batch)
        except torch.OutOfMemoryError:
            return False
        return True

    def largest_batch():
        """It bisects to within 2%, and empties the cache before each try."""
        low, high = BATCHES[workload] // 2, BATCHES[workload] * 3
        while high - low > max(1, low // 50):
            middle = (low + high) // 2
            run(0, 2)
            torch.cuda.empty_cache()
            low, high = (middle, high) if fits(middle) else (low, middle)
        return low

    answers = {
        "steps": lambda: workloads.STEPS,
        "step": step,
        "held": torch.cuda.max_memory_reserved,
        "live": torch.cuda.max_memory_allocated,
        "batch": largest_batch,
    }
    for line in sys.stdin:
        question, *numbers = line.split()
        print(answers[question](*map(int, numbers)), flush=True)


@contextlib.contextmanager
def started(workload, *limit):
    """Gives a function for each allocator, which asks that allocator's process a question."""

    def ask(process, question):
        print(question, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with contextlib.ExitStack() as processes:
        asks = {}
        for name, settings in SETTINGS.items():
            env = {**os.environ, "PYTORCH_ALLOC_CONF": settings, "TRANSFORMERS_VERBOSITY": "error"}
            allocator = "shared" if name == "tranche" else "native"
            command = [TRANCHE, "run", *limit, f"--allocator={allocator}", sys.executable]
            command += ["-m", "benchmarks.waste", "--serve", workload]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = processes.enter_context(
                subprocess.Popen(command, env=env, text=True, **pipes)
            )
            asks[name] = functools.partial(ask, process)
        yield asks


def ask_all(asks, question):
    with ThreadPoolExecutor(len(asks)) as threads:
        return dict(zip(asks, threads.map(lambda ask: ask(question), asks.values()), strict=True))


def time_a_pass(asks, steps):
    times, names = {name: [] for name in asks}, list(asks)
    for number in range(steps):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(asks[name](f"step {number}"))
    return times


def is_no_slower(title, times):
    """Compares with the fastest of PyTorch's allocators, step by step."""
    means = {name: statistics.mean(each) for name, each in times.items()}
    best = min(means.keys() - {"tranche"}, key=means.get)
    excess = [ours - its for ours, its in zip(times["tranche"], times[best], strict=True)]
    ratio = means["tranche"] / means[best]
    error = 2 * statistics.stdev(excess) / math.sqrt(len(excess)) / means[best]
    print_row(f"{title}, ms a step", {name: f"{1e3 * mean:.1f}" for name, mean in means.items()})
    print(f"    Tranche over {best}: {ratio:.3f}, give or take {error:.3f}")
    return ratio - error <= 1


def print_row(title, cells):
    print(f"  {title:28}", *(f"{cell:>20}" for cell in cells.values()))


def measure(workload):
    """Gives whether the targets are met."""
    print_row(workload, {name: name for name in SETTINGS})
    # The second set starts meanwhile. Neither has work while the other has.
    with started(workload, "--memory=16Gi") as limited:
        with started(workload) as asks:
            steps = int(ask_all(limited, "steps")["default"])
            # Loading the kernels is no part of an allocator's time.
            ask_all(asks, "step 0")
            is_no_slower("first pass", time_a_pass(asks, steps))
            is_fast = is_no_slower("second pass", time_a_pass(asks, steps))
            live = asks["default"]("live")
            waste = {name: held / live for name, held in ask_all(asks, "held").items()}
        print_row(
            f"held over {live // MIB:.0f} MiB live", {n: f"{w:.3f}" for n, w in waste.items()}
        )
        batches = ask_all(limited, "batch")
    print_row("largest batch in 16Gi", {name: int(batch) for name, batch in batches.items()})
    return (
        is_fast and waste["tranche"] <= MOST_WASTE and batches["tranche"] == max(batches.values())
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2])
    elif missed := [workload for workload in sys.argv[1:] or BATCHES if not measure(workload)]:
        sys.exit(f"missed a target: {', '.join(missed)}")
