"""A PyTorch server that fills most of a size in MiB, context included.

It answers each SIGUSR1 from all of its memory. With `busy`, it works without a pause instead.
"""

import signal
import sys
import time

# Before any thread starts, so that none of them takes the signal.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

import torch

torch.manual_seed(0)
weights = torch.randn(4096, 4096, device="cuda")
(weights @ weights).sum().item()
free, total = torch.cuda.mem_get_info()
piece = 128 << 20
count = ((int(sys.argv[1]) << 20) - (total - free)) // piece - 1
layers = [torch.randn(piece // 4, device="cuda") for _ in range(count)]


def answer() -> float:
    return sum(layer.sum().item() for layer in layers) + (weights @ weights).sum().item()


print(f"ready {answer()!r} at {time.time()}")
while sys.argv[2:] == ["busy"]:
    for _ in range(50):
        (weights @ weights).sum().item()
    print(f"worked at {time.time()}")
while signal.sigwait([signal.SIGUSR1]):
    print(f"answered {answer()!r} at {time.time()}")
