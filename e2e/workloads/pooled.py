"""Programs that use the shipped allocator, each in a process of its own under a limit of 2 GiB.

They run on the simulated GPU and on a real one. Each in `EVERY_BACKEND` runs on all the backends,
and with the library loaded both before and after CUDA starts.
"""

import ctypes
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p

from support import GIB, MIB, until
from support.pool import (
    ANY_STREAM,
    BACKENDS,
    INVALID,
    NOT_A_BLOCK,
    OUT_OF_MEMORY,
    PER_THREAD,
    UNSUPPORTED,
    Gpu,
    Pool,
)

EVERY_BACKEND, OUR_POOL = [], []
# A small block is freed to its stream's cache, and a larger one to the heap itself.
SIZES = [MIB, 4 * MIB]
OLD, NEW = 0x01D, 0x2E3
CONTEXT, BUFFER_ID, HAS_IPC, RANGE_START, RANGE_SIZE = 1, 7, 10, 11, 12


def listed_in(programs):
    return lambda program: programs.append(program.__name__) or program


def command(name, backend="virtual", order="early"):
    return [sys.executable, __file__, name, backend, order]


def start(backend, order):
    gpu = Gpu() if order == "late" else None
    pool = Pool()
    gpu = gpu or Gpu()
    given = None
    if backend == "given-pool":
        given = c_void_p(gpu.make("cuMemPoolCreate", (ctypes.c_uint32 * 32)(1, 0, 1, 0)))
    pool.must("set_backend", 0, BACKENDS.index(backend), given)
    return pool, gpu


def backend_of(pool):
    return BACKENDS[pool.figure("backend")]


def in_thread(step):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(step).result()


def overwrite_all_that_is_free(pool, gpu, stream):
    """Takes blocks until some must have come from what was freed, if the backend allows that."""
    blocks = [pool.alloc(size, stream) for size in SIZES for _ in range(8)]
    for block in blocks:
        gpu.fill(block, NEW, stream)
    gpu.finish(stream)
    for block in blocks:
        pool.free(block, stream)


@listed_in(EVERY_BACKEND)
def blocks_are_aligned_apart_and_counted(pool, gpu):
    sizes = [1, 255, 256, 257, 4096, MIB + 1, 40 * MIB]
    blocks = {pool.alloc(size): size for size in sizes}
    for power in (0, 9, 16, 21, 24):
        block = pool.get("alloc_aligned", 1000, 1 << power, 0, 0)
        assert block % (1 << power) == 0
        blocks[block] = 1000
    for number, (block, size) in enumerate(blocks.items()):
        assert block % 512 == 0
        gpu.fill(block, number, size=max(size, 4))
    for number, (block, size) in enumerate(blocks.items()):
        assert gpu.read(block) == gpu.read(block + max(size // 4 - 1, 0) * 4) == number
    assert pool.figure("live") == sum(-size // 512 * -512 for size in blocks.values())
    for block in blocks:
        pool.free(block)
    pool.must("shrink", 0)
    assert (pool.figure("live"), pool.figure("held")) == (0, 0) and pool.figure("peak_live")


@listed_in(EVERY_BACKEND)
def bad_calls_are_reported_and_change_nothing(pool, gpu):
    kept, freed, foreign = pool.alloc(MIB), pool.alloc(MIB), gpu.alloc(MIB).value
    gpu.fill(kept, OLD)
    pool.free(freed)
    for block in (freed, foreign, kept + 256, 1, 2**64 - 256):
        assert pool.status("free", block, gpu.stream()) == NOT_A_BLOCK
        assert pool.status("free", block, 0) == NOT_A_BLOCK and f"{block:#x}" in pool.error()
    out = c_uint64(1)
    for status, *call in [
        (INVALID, "alloc", None, 1, 0, 0),
        (INVALID, "alloc", byref(out), 1, 99, 0),
        (INVALID, "alloc", byref(out), 1, -1, 0),
        (INVALID, "alloc_aligned", byref(out), 1, 384, 0, 0),
        (INVALID, "set_backend", 0, (pool.figure("backend") + 5) % 6, c_void_p(1)),
        (INVALID, "set_limit_fraction", 0, float("nan")),
        (INVALID, "get", byref(out), 0, 99),
        (INVALID, "set_stack_reserve", 0),
        (OUT_OF_MEMORY, "alloc", byref(out), 2**64 - 1, 0, 0),
        (OUT_OF_MEMORY, "alloc", byref(out), 3 * GIB, 0, 0),
    ]:
        assert pool.status(*call) == status and pool.error(), call
    assert "3072 MiB was asked for" in pool.error() and "limit of 2048 MiB" in pool.error()
    assert out.value == 0 and pool.alloc(0) is None and pool.status("free", 0, 0) == 0
    assert len({pool.alloc(MIB), pool.alloc(MIB), kept}) == 3 and gpu.read(kept) == OLD


@listed_in(EVERY_BACKEND)
def a_busy_stream_keeps_what_it_has_freed(pool, gpu):
    other = gpu.stream()

    def free_while_busy(stream, free_on=None, then=lambda: None):
        gpu.must("cuCtxSetCurrent", context)
        blocks = [pool.alloc(size, stream) for size in SIZES]
        for block in blocks:
            gpu.fill(block, OLD, stream)
        gpu.finish(stream)
        gpu.hold_up(stream)
        seen = [gpu.peek(block, stream) for block in blocks]
        for block in blocks:
            pool.free(block, free_on or stream)
        then()
        return seen

    def destroyed():
        stream = gpu.stream()
        return free_while_busy(stream, then=lambda: gpu.destroy(stream))

    context = c_void_p(gpu.make("cuCtxGetCurrent"))
    for case, taker in [
        (lambda: free_while_busy(gpu.stream()), lambda: other),
        (lambda: free_while_busy(0), lambda: other),
        (lambda: free_while_busy(gpu.stream(), ANY_STREAM), lambda: other),
        (destroyed, gpu.stream),
        (lambda: in_thread(lambda: free_while_busy(PER_THREAD)), lambda: PER_THREAD),
    ]:
        pool.must("shrink", 0)
        seen = case()
        overwrite_all_that_is_free(pool, gpu, taker())
        gpu.finish()
        assert {word.value for word in seen} == {OLD}


@listed_in(EVERY_BACKEND)
def a_recorded_stream_is_waited_for(pool, gpu):
    home, other = gpu.stream(), gpu.stream()
    pool.free(pool.alloc(MIB, home), home)
    block = pool.alloc(MIB, home)
    gpu.fill(block, OLD, home)
    gpu.finish(home)
    gpu.hold_up(other)
    seen = gpu.peek(block, other)
    pool.must("record_stream", block, other)
    pool.free(block, home)
    overwrite_all_that_is_free(pool, gpu, home)
    pool.must("shrink", 0)
    gpu.finish()
    assert seen.value == OLD


@listed_in(EVERY_BACKEND)
def a_graph_keeps_its_blocks_until_it_is_gone(pool, gpu):
    stream, other = gpu.stream(), gpu.stream()
    pool.free(pool.alloc(4 * MIB, stream), stream)
    before = pool.alloc(MIB, stream)
    gpu.fill(before, OLD, stream)
    pool.free(pool.alloc(MIB, stream), stream)
    gpu.begin_capture(stream)
    first = gpu.peek(before, stream)
    pool.free(before, stream)
    scratch = pool.alloc(MIB, stream)
    gpu.fill(scratch, OLD + 1, stream)
    second = gpu.peek(scratch, stream)
    pool.free(scratch, stream)
    graph = gpu.end_capture(stream)
    for _ in range(2):
        pool.must("shrink", 0)
        overwrite_all_that_is_free(pool, gpu, other)
        kept = [pool.alloc(MIB, stream) for _ in range(60)]
        for block in kept:
            gpu.fill(block, NEW, stream)
        gpu.must("cuGraphLaunch", graph, c_void_p(stream))
        assert {gpu.read(block, stream) for block in kept} == {NEW}
        assert (first.value, second.value) == (OLD, OLD + 1)
        for block in kept:
            pool.free(block, stream)
    gpu.must("cuGraphExecDestroy", graph)
    until(lambda: pool.must("shrink", 0) or pool.figure("held") == 0, 10)


@listed_in(EVERY_BACKEND)
def an_empty_heap_gives_its_full_limit(pool, gpu):
    """However its earlier blocks were cut, an empty heap can serve its whole limit at once."""
    for limit, earlier in [(1024, 256), (100 * MIB + 512, 3 * MIB), (333 * MIB, 40 * MIB)]:
        pool.must("set_limit", 0, limit)
        stream = gpu.stream()
        for block in list(iter(lambda s=stream, n=earlier: pool.alloc(n, s), None)):
            pool.free(block, stream)
        whole = pool.alloc(limit)
        assert whole and not pool.alloc(1)
        pool.free(whole)
    pool.must("set_limit_fraction", 0, 0.25)
    assert pool.figure("limit") == 512 * MIB
    pool.must("set_limit", -1, 2**64 - 1)
    assert pool.figure("limit") == 2 * GIB


@listed_in(EVERY_BACKEND)
def headroom_is_left_for_others(pool, gpu):
    pool.must("set_headroom", 0, 300 * MIB)
    while pool.alloc(32 * MIB):
        pass
    assert 300 * MIB <= gpu.info()[0] < 340 * MIB and "300 MiB is to be kept" in pool.error()


@listed_in(EVERY_BACKEND)
def a_library_with_no_hook_gets_idle_memory(pool, gpu):
    by_lookup = c_void_p()
    gpu.must("cuGetProcAddress_v2", b"cuMemAlloc", byref(by_lookup), 12000, c_uint64(0), None)
    looked_up = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_size_t)(by_lookup.value)
    for alloc in (gpu.api["cuMemAlloc_v2"], looked_up):
        for block in list(iter(lambda: pool.alloc(32 * MIB), None)):
            pool.free(block)
        if backend_of(pool) not in ("virtual", "new-pool"):
            # Somebody else's CUDA pool is never trimmed, and by default lets go when it is waited for.
            gpu.finish()
        out = c_uint64()
        assert alloc(byref(out), c_size_t(GIB)) == 0
        gpu.free(out)


@listed_in(EVERY_BACKEND)
def threads_keep_their_patterns(pool, gpu):
    def work(seed):
        gpu.use(0)
        chance, stream, blocks = random.Random(seed), gpu.stream(), []
        for step in range(300):
            block = pool.alloc(chance.choice([512, 70_000, 3 * MIB]), stream)
            gpu.fill(block, seed << 16 | step, stream, 512)
            blocks.append((block, seed << 16 | step))
            if len(blocks) > 10:
                block, value = blocks.pop(chance.randrange(10))
                seen = gpu.peek(block, stream)
                pool.free(block, stream)
                yield seen, value
            if step % 50 == 0:
                pool.must(chance.choice(["shrink", "defragment"]), 0)

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda seed: list(work(seed)), range(4)))
    gpu.finish()
    assert all(seen.value == value for result in results for seen, value in result)


@listed_in(EVERY_BACKEND)
def a_block_is_shared_with_another_process(pool, gpu):
    neighbour, block, handle = pool.alloc(256), pool.alloc(5 * MIB), (ctypes.c_char * 64)()
    if "pool" in backend_of(pool):
        assert pool.status("share", handle, block) == UNSUPPORTED and "virtual" in pool.error()
        return
    gpu.fill(block, OLD, size=5 * MIB)
    gpu.finish()
    pool.must("share", handle, block)
    subprocess.run(command("open_and_answer"), input=handle.raw, check=True)
    assert gpu.read(block + 5 * MIB - 4) == NEW and neighbour


def open_and_answer(pool, gpu):
    block = pool.get("open", sys.stdin.buffer.read(), 0)
    assert gpu.read(block) == gpu.read(block + 5 * MIB - 4) == OLD
    gpu.fill(block + 5 * MIB - 4, NEW, size=4)
    pool.must("close", block)
    assert pool.status("close", block) == NOT_A_BLOCK


@listed_in(EVERY_BACKEND)
def cudas_own_calls_reach_the_allocator_through_its_proxy_pool(pool, gpu):
    stream, proxy_pool = c_void_p(gpu.stream()), c_void_p(pool.get("cuda_pool", 0))
    block = gpu.make("cuMemAllocFromPoolAsync", c_size_t(MIB), proxy_pool, stream)
    assert pool.figure("live") == MIB
    assert not gpu.may(
        "cuMemAllocFromPoolAsync", byref(c_void_p()), c_size_t(2**32), proxy_pool, stream
    )
    gpu.must("cuMemFreeAsync", c_uint64(block), stream)
    default = c_void_p(gpu.make("cuDeviceGetDefaultMemPool", 0))
    foreign = gpu.make("cuMemAllocFromPoolAsync", c_size_t(MIB), default, stream)
    assert pool.figure("live") == 0
    gpu.must("cuMemFreeAsync", c_uint64(foreign), stream)
    assert gpu.make("cuDeviceGetMemPool", 0) == default.value


@listed_in(OUR_POOL)
def a_stream_reuses_its_own_at_once_and_waits_for_no_other(pool, gpu):
    busy, other = gpu.stream(), gpu.stream()
    block = pool.alloc(8 * MIB, busy)
    over = gpu.hold_up(busy, 5)
    pool.free(block, busy)
    assert pool.alloc(8 * MIB, other) != block and pool.alloc(8 * MIB, busy) == block
    assert not over.value
    over.value = 1


@listed_in(OUR_POOL)
def under_pressure_it_waits_for_a_busy_stream(pool, gpu):
    pool.must("set_limit", 0, 8 * MIB)
    busy = gpu.stream()
    block = pool.alloc(8 * MIB, busy)
    over = gpu.hold_up(busy)
    pool.free(block, busy)
    gpu.destroy(busy)
    assert pool.alloc(8 * MIB, gpu.stream()) and over.value


@listed_in(OUR_POOL)
def many_short_lived_streams_do_not_grow_it(pool, gpu):
    def work():
        gpu.use(0)
        stream = gpu.stream()
        for on in (stream, PER_THREAD):
            pool.free(pool.alloc(8 * MIB, on), on)
        gpu.destroy(stream)
        gpu.finish()

    for _ in range(300):
        in_thread(work)
    assert pool.figure("peak_held") <= 32 * MIB


@listed_in(OUR_POOL)
def a_capture_reuses_its_own_and_is_not_broken_by_other_streams(pool, gpu):
    stream, other = gpu.stream(), gpu.stream()
    pool.free(pool.alloc(MIB, ANY_STREAM), ANY_STREAM)
    gpu.begin_capture(stream)
    for _ in range(20):
        block = pool.alloc(16 * MIB, stream)
        gpu.fill(block, OLD, stream)
        pool.free(block, stream)
        pool.free(pool.alloc(16 * MIB, other), other)
        pool.must("shrink", 0)
    gpu.end_capture(stream)
    assert pool.figure("peak_held") <= 36 * MIB


@listed_in(OUR_POOL)
def blocks_outlast_a_reset_of_the_context(pool, gpu):
    stream = gpu.stream()
    kept = pool.alloc(MIB, stream)
    gpu.fill(kept, OLD, stream)
    for on in (stream, 0, ANY_STREAM, PER_THREAD):
        pool.free(pool.alloc(4 * MIB, on), on)
    gpu.must("cuDevicePrimaryCtxReset_v2", 0)
    pool.must("shrink", 0)
    gpu = Gpu()
    overwrite_all_that_is_free(pool, gpu, gpu.stream())
    assert gpu.read(kept) == OLD


@listed_in(OUR_POOL)
def a_forked_child_is_refused_and_does_no_harm(pool, gpu):
    block = pool.alloc(MIB)
    if not (child := os.fork()):
        os._exit(pool.status("free", block, 0) != UNSUPPORTED or "spawn" not in pool.error())
    assert os.waitpid(child, 0)[1] == 0
    pool.free(block)


@listed_in(OUR_POOL)
def a_stale_or_altered_handle_opens_nothing(pool, gpu):
    block, handle, out = pool.alloc(MIB), (ctypes.c_char * 64)(), c_uint64()
    pool.must("share", handle, block)
    for place in (8, 16, 24, 41, 49, 58):
        altered = bytearray(handle.raw)
        altered[place] ^= 1
        assert pool.status("open", byref(out), bytes(altered), 0) == INVALID
    pool.must("close", pool.get("open", handle, 0))
    pool.free(block)
    assert pool.status("open", byref(out), handle, 0) == INVALID and "freed" in pool.error()
    assert pool.alloc(MIB) == block
    pool.must("share", (ctypes.c_char * 64)(), block)
    assert pool.status("open", byref(out), handle, 0) == INVALID


@listed_in(OUR_POOL)
def a_block_has_one_handle_which_is_mapped_once(pool, gpu):
    block, first, second = pool.alloc(8 * MIB), (ctypes.c_char * 64)(), (ctypes.c_char * 64)()
    gpu.fill(block, OLD)
    pool.must("share", first, block)
    gpu.must("cuIpcGetMemHandle", second, c_uint64(block + 5 * MIB))
    assert first.raw == second.raw
    opened = pool.get("open", first, 0)
    assert pool.get("open", second, 0) == opened
    pool.must("close", opened)
    assert gpu.read(opened) == OLD
    pool.must("close", opened)
    assert pool.status("close", opened) == NOT_A_BLOCK


@listed_in(OUR_POOL)
def the_driver_describes_a_block_as_it_would_a_plain_allocation(pool, gpu):
    """So vLLM, NCCL and UCX find what to share, and do not take one page for all of it."""
    neighbour, names = pool.alloc(512), (ctypes.c_int * 2)(RANGE_START, RANGE_SIZE)
    for block in (pool.alloc(6 * MIB), gpu.alloc(6 * MIB).value):
        for inside in map(c_uint64, (block, block + 5 * MIB)):
            start, size, places = c_uint64(), c_uint64(), (c_void_p * 2)()
            gpu.must("cuMemGetAddressRange_v2", byref(start), byref(size), inside)
            assert (start.value, size.value) == (block, 6 * MIB)
            assert gpu.make("cuPointerGetAttribute", RANGE_START, inside) == block
            start.value = size.value = 0
            places[:] = ctypes.addressof(start), ctypes.addressof(size)
            gpu.must("cuPointerGetAttributes", 2, names, places, inside)
            assert (start.value, size.value) == (block, 6 * MIB)
            assert gpu.api.cuMemRetainAllocationHandle(byref(c_uint64()), inside) == 1
    assert neighbour


@listed_in(OUR_POOL)
def a_block_has_a_context_and_an_id_of_its_own(pool, gpu):
    """UCX shares only what has a context, and keeps what it has opened until the id changes."""

    def ask(name, address):
        return gpu.make("cuPointerGetAttribute", name, c_uint64(address))

    for size in SIZES:
        first, neighbour = pool.alloc(size), pool.alloc(size)
        assert ask(CONTEXT, first) == gpu.make("cuCtxGetCurrent") and ask(HAS_IPC, first) == 1
        first_id = ask(BUFFER_ID, first)
        assert first_id == ask(BUFFER_ID, first + size - 1) != ask(BUFFER_ID, neighbour)
        pool.free(first)
        assert pool.alloc(size) == first and ask(BUFFER_ID, first) != first_id


def hold_idle(pool, gpu):
    """Holds 700 MiB idle, on a stream that is busy for as long as it is told."""
    stream = gpu.stream()
    block = pool.alloc(700 * MIB, stream)
    gpu.hold_up(stream, float(input()))
    pool.free(block, stream)
    print(flush=True)
    sys.stdin.read()
    os._exit(0)


def idle_holder(busy_for):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command("hold_idle"), text=True, **pipes)
    print(busy_for, file=process.stdin, flush=True)
    assert process.stdout.readline() == "\n"
    return process


@listed_in(OUR_POOL)
def another_process_gives_up_its_idle_memory(pool, gpu):
    for alloc, free in ((pool.alloc, pool.free), (gpu.alloc, gpu.free)):
        with idle_holder(busy_for=0.1):
            block = alloc(gpu.info()[0] + 600 * MIB)
            assert block
            free(block)
            pool.must("shrink", 0)


@listed_in(OUR_POOL)
def a_busy_or_stopped_process_is_not_waited_for_without_end(pool, gpu):
    with idle_holder(busy_for=3600) as process:
        assert not gpu.alloc(gpu.info()[0] + 600 * MIB)
        process.send_signal(signal.SIGSTOP)
        assert not gpu.alloc(gpu.info()[0] + 600 * MIB)
        process.kill()


if __name__ == "__main__":
    name, backend, order = sys.argv[1:]
    globals()[name](*start(backend, order))
