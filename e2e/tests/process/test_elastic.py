"""The shipped guard in an elastic pool, over the simulated driver. The tests play the agent."""

import contextlib
import signal
import time
from pathlib import Path

import pytest

from harness.elastic_pool import ElasticPool, calls_cuda_when_loaded
from support import GIB, MIB, until

CONTEXT = 72 * MIB
START = """
import ctypes, threading, time
from ctypes import byref, c_size_t
from support import GIB, MIB, rm
from support.cuda import Cuda
from support.nvml import Card
cuda = Cuda()

def fill(block, value):
    cuda.must("cuMemsetD32Async", block, value, c_size_t(1), None)
    cuda.must("cuCtxSynchronize")

def first_word(block):
    word = ctypes.c_uint32()
    cuda.must("cuMemcpyDtoHAsync_v2", byref(word), block, c_size_t(4), None)
    cuda.must("cuCtxSynchronize")
    return word.value
"""
HOLD = START + "fill(block := cuda.alloc(GIB), 7)"


@pytest.fixture
def pool_on():
    with contextlib.ExitStack() as pools:

        def make(machine, limit=4 * GIB):
            table = Path(machine.env["LD_LIBRARY_PATH"], "libcudadebugger.so.1")
            card = table.read_text().split()[1]
            return pools.enter_context(ElasticPool(card, limit, machine.env))

        yield make


@pytest.fixture
def pool(machine, pool_on):
    return pool_on(machine)


def used_mib(machine):
    """Of the first card, by the driver."""
    source = "from support.nvml import Card; print(sum(Card().processes().values()) >> 20)"
    return int(machine.run("--memory=256Mi", "--", "python3", "-c", source).stdout)


def test_the_limit_is_the_total_whatever_the_grant(pool):
    pool.grant(GIB)
    assert pool.start(START).run("cuda.info()") == [4 * GIB - CONTEXT, 4 * GIB]


def test_an_allocation_waits_for_its_grant_outside_the_driver(pool):
    pool.grant(GIB)
    program = pool.start(START)
    program.begin("bool(cuda.alloc(2 * GIB))")
    until(lambda: pool.member().needs == 2 * GIB + CONTEXT)
    assert not program.has_answered(0.2) and pool.member().driver_waiters == 0
    pool.grant(2 * GIB + CONTEXT)
    assert program.answer() and pool.member().needs == 0 and program.said() == ""


def test_a_process_is_parked_while_it_waits_and_asks_for_both_amounts_to_wake(pool):
    pool.grant(2 * GIB)
    program = pool.start(HOLD)
    program.begin("bool(cuda.alloc(2 * GIB)), first_word(block)")
    until(lambda: pool.member().needs)
    pool.park()
    # The wait for a grant has a deadline, but a parked process cannot be failed.
    pool.write(wait=0)
    member = pool.reaches("Waking")
    assert (member.parked, member.needs) == (GIB + CONTEXT, 3 * GIB + CONTEXT)
    assert not program.has_answered(0.2)
    pool.grant(4 * GIB)
    pool.let_wake()
    assert program.answer() == [True, 7]


def test_a_request_by_another_route_waits_in_the_driver_and_cannot_be_parked(pool):
    pool.grant(GIB)
    program = pool.start(START)
    program.begin("bool(rm.Client().memory(2 * GIB))")
    until(lambda: pool.member().driver_waiters == 1)
    assert pool.order() == ["Busy"]
    pool.grant(3 * GIB)
    assert program.answer() and pool.member().driver_waiters == 0


@pytest.mark.parametrize("route", ["cuda.alloc", "rm.Client().memory"])
@pytest.mark.parametrize("why", [{"wait": 100}, {"reachable": 2 * GIB}], ids=str)
def test_a_request_that_gets_no_room_is_out_of_memory_and_harmless(pool, route, why):
    pool.grant(GIB, **why)
    program = pool.start(START)
    program.begin(f"bool({route}(2 * GIB)), bool(cuda.alloc(MIB))")
    assert program.answer(10) == [False, True]
    assert "beyond its share, and no room could be made" in program.said()
    assert pool.member().needs == 0


def test_past_the_limit_nothing_waits(pool):
    pool.grant(GIB)
    program = pool.start(START)
    program.begin("bool(cuda.alloc(4 * GIB))")
    assert not program.answer(10)
    assert "raise the pod's tranche.dev/gpu-memory-limit" in program.said()


def test_a_pool_keeps_its_grant_if_the_file_is_lost_and_a_new_process_gets_nothing(pool):
    program = pool.start(START)
    (pool.folder / "grant").unlink()
    assert program.run("bool(cuda.alloc(GIB))")
    with pytest.raises(AssertionError, match="cuDevicePrimaryCtxRetain gave 2"):
        pool.start(START)


def test_a_parked_process_leaves_the_card_and_wakes_as_it_was(machine, pool):
    program = pool.start(HOLD)
    assert used_mib(machine) > 1024
    for _ in range(3):
        pool.park()
        assert (pool.member().held, used_mib(machine)) == (0, 0)
        assert program.run("1 + 1") == 2 and pool.member().phase == "Parked"
        assert pool.wake(program, "first_word(block)") == 7
        assert program.run("cuda.info()[0]") == 3 * GIB - CONTEXT
    assert program.run("cuda.free(block); cuda.info()[0]") == 4 * GIB - CONTEXT


def test_waking_needs_both_leave_and_a_grant_for_all_of_the_memory(pool):
    program = pool.start(HOLD)
    pool.park()
    program.begin("first_word(block)")
    pool.reaches("Waking")
    assert not program.has_answered(0.2)
    pool.grant(GIB)
    pool.let_wake()
    assert not program.has_answered(0.2) and pool.member().held == 0
    pool.grant(GIB + CONTEXT)
    pool.let_wake()
    assert program.answer() == 7


def test_a_lowered_limit_does_not_keep_a_process_from_waking(pool):
    program = pool.start(HOLD)
    pool.park()
    limit = pool.folder / "limit"
    limit.write_text(limit.read_text().replace(str(4 * GIB), str(512 * MIB)))
    time.sleep(0.15)
    assert pool.wake(program, "first_word(block), cuda.alloc(MIB)") == [7, None]


def test_parked_memory_counts_against_the_limit_until_its_process_ends(pool):
    parked = pool.start(HOLD)
    pool.park()
    other = pool.start(START)
    assert other.run("cuda.info()[0], cuda.alloc(3 * GIB)") == [3 * GIB - 2 * CONTEXT, None]
    parked.kill()
    assert other.run("bool(cuda.alloc(3 * GIB))")


def test_each_process_of_a_pool_parks_and_wakes_by_itself(pool):
    first, second = pool.start(HOLD), pool.start(HOLD)
    pool.park(slots=2)
    assert pool.wake(second, "first_word(block)", slot=1) == 7
    assert pool.member(0).phase == "Parked"
    assert pool.wake(first, "first_word(block)") == 7


def test_only_a_process_with_no_calls_and_no_queued_work_is_idle(pool):
    program = pool.start(HOLD)
    program.run("done = threading.Event()\ndef work():\n while not done.wait(0.01): cuda.info()")
    program.run("threading.Thread(target=lambda: cuda.use(0) or work()).start()")
    time.sleep(1.3)
    assert pool.member().idle_ms < 1000 and pool.order("park-if-idle") == ["Busy"]

    program.run("done.set(); flag = ctypes.c_uint32()")
    program.run("cuda.must('cuStreamWaitValue32_v2', None, byref(flag), 1)")
    until(lambda: pool.member().idle_ms > 1000)
    assert pool.order("park-if-idle") == ["Busy"]

    program.run("flag.value = 1")
    until(lambda: pool.member().idle_ms > 1000)
    assert pool.order("park-if-idle") == [None]


@pytest.mark.parametrize("call", ["cuda.must('cuCtxSynchronize')", "cuda.info()"])
def test_calls_that_the_driver_would_let_into_a_parked_process_wake_it_first(pool, call):
    program = pool.start(HOLD)
    pool.park()
    assert pool.wake(program, f"{call}; first_word(block)") == 7


def test_a_function_that_was_looked_up_before_cuda_started_passes_the_gate(pool):
    """Python keeps its address on the heap, where the guard could not find it later."""
    early = "import ctypes; early = ctypes.CDLL('libcuda.so.1').cuCtxSynchronize"
    program = pool.start(f"{early}\n{HOLD}")
    pool.park()
    assert pool.wake(program, "early(), first_word(block)") == [0, 7]


# The guard does not see this way of loading the driver, so the function is not behind the gate.
UNGATED = """
import ctypes, os
ungated = ctypes.CDLL("libcuda.so.1", os.RTLD_DEEPBIND).cuMemsetD32Async
"""


def test_a_call_that_misses_the_gate_wakes_the_process_from_the_drivers_lock(pool):
    program = pool.start(UNGATED + HOLD)
    pool.park()
    assert pool.wake(program, "ungated(block, 9, c_size_t(1), None), first_word(block)") == [0, 9]


POLL = """
stream, context, capturing = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint32(9)
cuda.must("cuStreamCreate", byref(stream)), cuda.must("cuCtxGetCurrent", byref(context))
def poll():
    cuda.must("cuCtxSetCurrent", context), cuda.must("cuStreamIsCapturing", stream, byref(capturing))
    return capturing.value or cuda.api.cuStreamQuery(stream)
"""


def test_polling_a_stream_as_jax_does_is_no_work_and_wakes_nothing(pool):
    program = pool.start(HOLD + POLL)
    until(lambda: program.run("poll()") == 0 and pool.member().idle_ms > 1000, pause=0.02)
    assert pool.order("park-if-idle") == [None]
    assert program.run("capturing.value = 9; poll()") == 0 and pool.member().phase == "Parked"


def test_a_process_that_is_parked_in_the_middle_of_a_capture_wakes_to_say_so(pool):
    program = pool.start(HOLD + POLL + "cuda.must('cuStreamBeginCapture_v2', stream)")
    pool.park()
    assert pool.wake(program, "poll()") == 1
    program.run("cuda.must('cuStreamEndCapture', stream, byref(ctypes.c_void_p()))")
    pool.park()
    assert program.run("poll()") == 0


def test_busy_threads_are_parked_between_their_calls(pool):
    program = pool.start(f"""{HOLD}
done, counts = threading.Event(), []
def work():
    cuda.use(0)
    for count in range(1 << 30):
        fill(own := cuda.alloc(MIB), count)
        assert first_word(own) == count and cuda.info()[1] == 4 * GIB
        cuda.free(own)
        if done.is_set():
            return counts.append(count)
threads = [threading.Thread(target=work) for _ in range(4)]
[thread.start() for thread in threads]
""")
    for _ in range(8):
        pool.park()
        pool.let_wake()
        pool.reaches("Awake")
    counts = program.run("done.set(); [thread.join() for thread in threads]; counts")
    assert len(counts) == 4 and min(counts) > 8, program.said()


def test_a_child_that_is_forked_from_a_parked_process_is_not_held(pool):
    program = pool.start(HOLD)
    pool.park()
    source = "import os; os.waitpid(os.fork() or os._exit(cuda.api.cuInit(0)), 0)[1]"
    assert program.run(source) == 0 and pool.member().phase == "Parked"


def test_a_thread_that_polls_nvml_neither_hangs_nor_wakes_the_process(pool):
    program = pool.start(HOLD + "; card = Card()")
    before = program.run("card.memory().used")
    pool.park()
    assert program.run("card.memory().used") == before and pool.member().phase == "Parked"
    assert pool.wake(program, "sum(card.processes().values())") > GIB


@pytest.mark.parametrize(
    "obstacle, begin, end",
    [
        ("ManagedMemory", "it = cuda.alloc_managed(4 * MIB)", "cuda.free(it)"),
        ("SharedMemory", "c = rm.Client(); c.share(c.memory(MIB))", "c.free(c.client)"),
    ],
)
def test_a_process_that_cannot_be_parked_says_why_and_is_unharmed(pool, obstacle, begin, end):
    program = pool.start(f"{HOLD}; {begin}")
    assert pool.order() == [obstacle] and pool.member().obstacle == obstacle
    assert program.run("first_word(block)") == 7
    program.run(end)
    pool.park()


def exempt_managed_memory(pool):
    limit = pool.folder / "limit"
    limit.write_text(limit.read_text().replace("elastic", "managed exempt\nelastic"))


def test_managed_memory_that_is_not_charged_is_found_out_by_the_driver(pool):
    exempt_managed_memory(pool)
    program = pool.start(f"{HOLD}; cuda.alloc_managed(4 * MIB)")
    assert pool.order() == ["Unsupported"]
    assert program.run("first_word(block)") == 7 and pool.member().parked == 0


def test_an_older_driver_cannot_park(machine_with, pool_on):
    pool = pool_on(machine_with("24576", driver="550.54.15"))
    program = pool.start(HOLD)
    assert pool.order() == ["OldDriver"] and program.run("first_word(block)") == 7


def test_a_restore_that_meets_a_full_card_ends_the_process_with_a_message(machine_with, pool_on):
    """The agent never allows this. The driver's own answer is to hang for ever."""
    machine = machine_with("2048")
    pool, neighbour = pool_on(machine), pool_on(machine)
    program = pool.start(HOLD)
    pool.park()
    neighbour.start(HOLD)
    program.begin("first_word(block)")
    pool.let_wake()
    assert program.process.wait(20) == 70
    assert "could not resume this parked process (CUDA error 2)" in program.said()


def test_a_parked_process_takes_signals_as_before(pool):
    program = pool.start(HOLD)
    program.run("import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])")
    pool.park()
    program.process.send_signal(signal.SIGUSR1)
    assert program.run("signal.sigwait([signal.SIGUSR1])") == signal.SIGUSR1
    program.process.terminate()
    assert program.process.wait(10) == -signal.SIGTERM


def test_a_process_of_any_other_pool_gets_no_thread(pool):
    threads = "open('/proc/self/status').read().split('Threads:')[1].split()[0]"
    assert pool.start(START).run(threads) == "2"
    limit = pool.folder / "limit"
    limit.write_text(limit.read_text().replace("elastic\n", ""))
    assert pool.start(START).run(threads) == "1"


@pytest.mark.parametrize("first", ["Pool()", "Cuda()"])
@pytest.mark.parametrize("route", ["heap.alloc(2 * GIB)", "from_its_cuda_pool(2 * GIB)"])
def test_the_shared_allocator_waits_outside_the_driver_too(pool, first, route):
    pool.grant(GIB)
    program = pool.start(f"""
from support.pool import *
from support import GIB
{first}; Cuda(); heap = Pool(); heap.alloc(1)
def from_its_cuda_pool(size):
    handle = c_void_p(heap.get("cuda_pool", 0))
    return Gpu().make("cuMemAllocFromPoolAsync", c_size_t(size), handle, None)
""")
    program.begin(f"bool({route}) and heap.figure('live') > 2 * GIB")
    until(lambda: pool.member().needs)
    pool.park()
    pool.grant(4 * GIB)
    pool.let_wake()
    assert program.answer()


def test_the_shared_allocator_gives_back_idle_memory_when_asked_and_stays_idle(pool):
    pool.start("from support.pool import *; Cuda(); heap = Pool(); heap.free(heap.alloc(2 << 30))")
    until(lambda: pool.member().idle_ms > 500)
    assert pool.member().held > 2 * GIB
    pool.write(shrink=1)
    until(lambda: pool.member().held < GIB, 10)
    time.sleep(0.25)
    assert pool.member().idle_ms > 700


# Blocks on pages of both sizes, with holes between them. Each has a number at both of its ends.
HEAP = f"""{START}
from support.pool import Pool
heap = Pool()
sizes = [3 * MIB, 100 * MIB, 512, 40 * MIB, 5 * MIB, 70 * MIB, 9 * MIB]
blocks = [(heap.alloc(size), size) for size in sizes]
holes = [heap.alloc(200 * MIB), blocks.pop(3)[0], blocks.pop(3)[0]]
ends = [ctypes.c_uint64(start + at) for start, size in blocks for at in (0, size - 4)]
for number, end in enumerate(ends):
    fill(end, number + 1)
for hole in holes:
    heap.free(hole)
is_intact = lambda: [first_word(end) for end in ends] == list(range(1, len(ends) + 1))
"""


def mapped_pages(program):
    """The simulated driver leaves its pages mapped in a checkpoint, so only the allocator removes them."""
    return Path(f"/proc/{program.process.pid}/maps").read_text().count("memfd:gpu")


def test_the_shared_allocator_parks_its_own_pages_and_skips_the_free_ones(pool):
    program = pool.start(HEAP)
    assert pool.member().held > CONTEXT + 420 * MIB
    for _ in range(2):
        assert mapped_pages(program) > 0
        pool.park()
        parked = pool.member().parked
        assert (mapped_pages(program), pool.member().held) == (0, 0)
        assert CONTEXT + 182 * MIB < parked < CONTEXT + 230 * MIB
        assert pool.wake(program, "is_intact()") and pool.member().held == parked
    program.run("[heap.free(start) for start, _ in blocks], heap.must('shrink', 0)")
    assert pool.member().held == CONTEXT


def test_its_pages_come_back_if_the_driver_refuses_the_rest(pool):
    exempt_managed_memory(pool)
    program = pool.start(f"{HEAP}\ncuda.alloc_managed(4 * MIB)")
    assert pool.order() == ["Unsupported"] and program.run("is_intact()")


def test_no_thread_reaches_the_card_while_its_pages_are_away(pool):
    program = pool.start(f"""{UNGATED}{HEAP}
done = threading.Event()
def write_past_the_gate():
    global count
    cuda = Cuda()
    for count in range(1, 1 << 30):
        assert ungated(ends[0], count, c_size_t(1), None) == 0
        if done.wait(0.001):
            return
def grow_and_shrink():
    cuda = Cuda()
    while not done.is_set():
        fill(ctypes.c_uint64(block := heap.alloc(7 * MIB)), 0)
        heap.free(block), heap.must("shrink", 0)
threads = [threading.Thread(target=work) for work in (write_past_the_gate, grow_and_shrink)]
[thread.start() for thread in threads]
""")
    for _ in range(5):
        pool.park()
        pool.let_wake()
        pool.reaches("Awake")
    finish = "done.set(); [thread.join() for thread in threads]"
    assert program.run(f"{finish}; first_word(ends[0]) == count > 5")
    assert program.run("fill(ends[0], 1); is_intact()") and program.said() == ""


def test_a_library_that_calls_cuda_as_it_is_loaded_wakes_the_allocator(pool, tmp_path):
    """Its thread holds the loader's lock while it waits."""
    program = pool.start(HEAP)
    pool.park()
    library = calls_cuda_when_loaded(tmp_path)
    assert pool.wake(program, f"ctypes.CDLL('{library}'); is_intact()")


def test_a_process_whose_pages_are_away_wakes_to_unmap_some_and_can_exit(pool):
    program = pool.start(HEAP)
    pool.park()
    program.run("heap.free(blocks.pop()[0]); del ends[-2:]")
    assert pool.member().phase == "Parked"
    assert pool.wake(program, "heap.must('shrink', 0); is_intact()")
    pool.park()
    program.process.stdin.close()
    assert program.process.wait(10) == 0
