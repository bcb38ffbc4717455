"""Frees every other block of 2 GiB, in our pool and in CUDA's, and sees what each can do then."""

import os
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p

from support import GIB, MIB
from support.nvml import Card
from support.pool import Gpu, Pool

CAP = int(2.1 * GIB)


def chequered(alloc, free):
    blocks = [alloc(4 * MIB) for _ in range(512)]
    for block in blocks[::2]:
        free(block)
    return blocks[1::2]


def main():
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


if __name__ == "__main__":
    main()
