"""Takes all the GPU memory that PyTorch can get, for ever, and starts again at /tmp/drop."""

import contextlib
import os
import time

import torch

from support.nvml import Card

BLOCK_MIB = 256
card, blocks, last = Card(), [], None
while True:
    if os.path.exists("/tmp/drop"):
        os.remove("/tmp/drop")
        blocks.clear()
        torch.cuda.empty_cache()
    with contextlib.suppress(torch.OutOfMemoryError):
        blocks.append(torch.ones(BLOCK_MIB << 18, device="cuda"))
    state = card.memory().total >> 20, len(blocks) * BLOCK_MIB
    if state != last:
        print(f"total {state[0]} held {state[1]} at {time.time()}")
    last = state
    time.sleep(0.02)
