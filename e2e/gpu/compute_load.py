"""Loads for a card: compute_load.py [PROCESSES]

Each line of its input is `KIND START END`, with times on the monotonic clock. It works until END, and
prints a figure for the time after START. For `launches` and `graphs` that is the matrix products that all
its processes made in a second, and for `training` it is in proportion to the steps. For `requests` it is the
99th percentile of a small request's time, in ms.
"""

import functools
import multiprocessing
import random
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

PRODUCTS, QUEUED_STEPS = 20, 2


@functools.cache
def training_step() -> Callable[[], None]:
    import torch

    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).to("cuda", torch.bfloat16)
    batch = torch.randn(24, 512, 1024, device="cuda", dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def serve(orders: Connection) -> None:
    import torch

    large, small = (torch.randn(n, n, device="cuda", dtype=torch.bfloat16) for n in (4096, 1024))
    outputs = {large: torch.empty_like(large), small: torch.empty_like(small)}

    def multiply(matrix: torch.Tensor = large, times: int = PRODUCTS) -> None:
        for _ in range(times):
            torch.mm(matrix, matrix, out=outputs[matrix])

    multiply(large, 1), multiply(small, 1)
    batch, request = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(batch):
        multiply()
    with torch.cuda.graph(request):
        multiply(small, 400)
    steps = {"launches": multiply, "graphs": batch.replay, "requests": request.replay}
    steps["training"] = lambda: training_step()()
    orders.send(None)

    while True:
        kind, start, end = orders.recv()
        times, queued = [], []
        while (began := time.monotonic()) < end:
            steps[kind]()
            # A context whose queue runs dry gives up the rest of its slice.
            queued.append(torch.cuda.current_stream().record_event())
            if kind == "requests" or len(queued) > QUEUED_STEPS:
                queued.pop(0).synchronize()
            if start < (now := time.monotonic()) < end:
                times.append(now - began)
            if kind == "requests":
                time.sleep(random.uniform(0.01, 0.02))
        torch.cuda.synchronize()
        if kind == "requests":
            orders.send(1e3 * sorted(times)[len(times) * 99 // 100])
        else:
            orders.send(PRODUCTS * len(times) / (end - start))


if __name__ == "__main__":
    pipes = [multiprocessing.Pipe() for _ in range(int(sys.argv[1]) if sys.argv[1:] else 1)]
    for _, theirs in pipes:
        multiprocessing.Process(target=serve, args=(theirs,), daemon=True).start()
        theirs.close()
    for ours, _ in pipes:
        ours.recv()
    print("ready", flush=True)
    for line in sys.stdin:
        kind, *times = line.split()
        for ours, _ in pipes:
            ours.send((kind, *map(float, times)))
        print(sum(ours.recv() for ours, _ in pipes), flush=True)
