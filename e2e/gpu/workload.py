"""Runs one framework out of memory, recovers, fills up again and waits: workload.py NAME."""

import json
import signal
import sys

BLOCK = 64 << 20


def torch_parts():
    import torch

    return (
        torch.cuda.get_device_properties(0).total_memory,
        lambda: torch.ones(BLOCK // 4, device="cuda"),
        torch.cuda.OutOfMemoryError,
    )


def jax_parts():
    import jax

    # JAX shows only the part of the card that it has taken, so ask the driver what JAX was told.
    jax.numpy.ones(1).block_until_ready()
    return (
        driver_total(),
        lambda: jax.numpy.ones(BLOCK // 4).block_until_ready(),
        (jax.errors.JaxRuntimeError, ValueError),
    )


def cupy_parts():
    import cupy

    return (
        cupy.cuda.runtime.memGetInfo()[1],
        lambda: cupy.ones(BLOCK // 4, "float32"),
        cupy.cuda.memory.OutOfMemoryError,
    )


def driver_total():
    import ctypes

    total = ctypes.c_size_t()
    assert ctypes.CDLL("libcuda.so.1").cuDeviceTotalMem_v2(ctypes.byref(total), 0) == 0
    return total.value


def main(name):
    total, make, out_of_memory = {"torch": torch_parts, "jax": jax_parts, "cupy": cupy_parts}[
        name
    ]()
    # Kernels load on first use, and that takes memory too.
    assert float(make().sum()) == BLOCK // 4
    blocks = []
    try:
        while len(blocks) * BLOCK <= total:
            blocks.append(make())
        sys.exit("went past the limit")
    except out_of_memory as error:
        refusal = f"{type(error).__name__}: {str(error).splitlines()[0][:60]}"
    reached = len(blocks) * BLOCK
    del blocks[:4]
    right = float(make().sum()) == BLOCK // 4
    report = {"total": total, "reached": reached, "refusal": refusal, "recovered": right}
    print("report", json.dumps(report), flush=True)
    signal.pause()


if __name__ == "__main__":
    main(sys.argv[1])
