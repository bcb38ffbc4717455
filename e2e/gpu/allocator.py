"""The allocator on a real card: the suite that the simulated one gets, waste, and a stress test."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

from support import GIB, LIBRARIES, MIB, TRANCHE
from support.nvml import Card
from support.pool import BACKENDS, Gpu, Pool
from workloads import pooled

CAP = int(2.1 * GIB)


def suite():
    cases = [(name, "virtual") for name in pooled.OUR_POOL]
    cases += [(name, backend) for name in pooled.EVERY_BACKEND for backend in BACKENDS]
    cases = [(*case, "early") for case in cases] + [(*c, "late") for c in cases if "virtual" in c]

    def run(case):
        command = ["timeout", "60", TRANCHE, "run", "-m", "2Gi", "--", *pooled.command(*case)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.returncode and f"{case}: {done.returncode} {done.stderr[-500:]}"

    with ThreadPoolExecutor(8) as threads:
        failures = list(filter(None, threads.map(run, cases)))
    print(*failures, f"{len(cases) - len(failures)} of {len(cases)} programs passed", sep="\n")
    assert not failures


def chequered(alloc, free):
    blocks = [alloc(4 * MIB) for _ in range(512)]
    for block in blocks[::2]:
        free(block)
    return blocks[1::2]


def fragments():
    pool, gpu = Pool(), Gpu()
    before = Card().processes()[os.getpid()]
    pool.free(pool.alloc(6 * GIB))
    kept = chequered(pool.alloc, pool.free)
    pool.must("shrink", 0)
    ours = Card().processes()[os.getpid()] - before
    for block in kept:
        pool.free(block)
    pool.must("set_limit", 0, CAP)
    chequered(pool.alloc, pool.free)
    fits = bool(pool.alloc(GIB))

    # CUmemPoolProps, whose seventh word is the low half of its largest size.
    theirs = c_void_p(gpu.make("cuMemPoolCreate", (c_uint32 * 32)(1, 0, 1, 0, 0, 0, CAP)))
    chequered(
        lambda size: gpu.make("cuMemAllocFromPoolAsync", c_size_t(size), theirs, None),
        lambda block: gpu.must("cuMemFreeAsync", c_uint64(block), None),
    )
    gpu.finish()
    gpu.must("cuMemPoolTrimTo", theirs, c_size_t(0))
    reserved = c_uint64()
    gpu.must("cuMemPoolGetAttribute", theirs, 5, byref(reserved))
    also = gpu.may("cuMemAllocFromPoolAsync", byref(c_uint64()), c_size_t(GIB), theirs, None)
    print("2 GiB of 4 MiB blocks, every other one freed:")
    print(f"  Tranche keeps {ours / GIB:.3f} GiB after shrink; 1 GiB more fits in 2.1: {fits}")
    print(f"  CUDA's pool keeps {reserved.value / GIB:.3f} GiB after a trim; it fits: {also}")
    assert ours <= 1.05 * GIB and fits


def stack_reserve():
    source = """
import os, tranche; from support.nvml import Card
tranche.install(); import torch
assert (torch.ones(64, 64, device="cuda") + 1).sum() == 8192
print(Card().processes()[os.getpid()] >> 20)"""
    command = [TRANCHE, "run", "-m", "4Gi", "--", sys.executable, "-c", source]
    kept, dropped = (
        int(subprocess.check_output(command, env={**os.environ, "TRANCHE_STACK_RESERVE": switch}))
        for switch in ("on", "off")
    )
    print(f"a PyTorch process takes {kept} MiB, and {dropped} MiB with no stack reserve")
    assert dropped < kept


def stress():
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("stress.cu"), f"{folder}/stress"
        linking = [f"-L{LIBRARIES}", "-ltranche", f"-Xlinker=-rpath={LIBRARIES}"]
        options = ["-O2", "-arch=native", f"-I{LIBRARIES}/include", "-o", program]
        subprocess.run(["nvcc", source, *options, *linking], check=True)
        subprocess.run([program, "10"], check=True, timeout=100)
        for backend in ("new-pool", "plain"):
            print(f"{backend}: ", end="", flush=True)
            env = {**os.environ, "TRANCHE_BACKEND": backend}
            subprocess.run([program, "2"], check=True, timeout=100, env=env)


def main():
    for check in (suite, stack_reserve, stress, fragments):
        check()
