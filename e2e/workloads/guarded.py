"""Programs that `test_guard.py` runs under a limit of 1 GiB. Each fails by an assertion."""

import ctypes
import errno
import fcntl
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from support import GIB, MIB, TRANCHE, rm, until
from support.cuda import Cuda
from support.limit import change_limit, limit_file, replace_limit
from support.nvml import Card

forking = multiprocessing.get_context("fork")


def free_now():
    return Card().memory().free


def in_child(work):
    child = forking.Process(target=work)
    child.start()
    return child


def finish(*children):
    for child in children:
        child.join()
        assert child.exitcode == 0


def every_query_reports_the_limit():
    cuda, total = Cuda(), ctypes.c_size_t()
    cuda.must("cuDeviceTotalMem_v2", ctypes.byref(total), 0)
    before = cuda.info()[0]
    assert cuda.alloc(100 * MIB)
    expected = (before - 100 * MIB, GIB)
    client, memory = rm.Client(), Card().memory()
    heap = client.call(0x4A, 184, (0, "I", client.client), (4, "I", client.device), (8, "I", 5))
    assert (rm.field(heap, 32, "Q"), rm.field(heap, 24, "Q")) == expected
    assert cuda.info() == client.sizes() == (memory.free, memory.total) == expected
    assert total.value == GIB and memory.reserved == 0


def what_is_free_can_be_had_and_no_more():
    cuda = Cuda()
    free = cuda.info()[0]
    for size in (free + 1, 2**63, 2**64 - 1):
        assert not cuda.alloc(size)
    whole = cuda.alloc(free)
    assert whole and not cuda.alloc(1)
    assert GIB - 16 * MIB <= Card().processes()[os.getpid()] <= GIB
    cuda.free(whole)
    assert cuda.info()[0] == free


def blocks_are_charged_as_the_driver_rounds_them():
    cuda = Cuda()
    for size, charge in ((MIB + 512, 2 * MIB), (4096, 65536)):
        before = cuda.info()[0]
        assert cuda.alloc(size) and cuda.info()[0] == before - charge


def every_form_of_allocation_is_charged():
    for wrapped in (False, True):
        c = rm.Client(wrapped)
        size = 600 * MIB
        forms = [
            (c.memory, size),
            (c.memory, size, c.subdevice),
            (c.memory, size, None, 0x40, 32),
            (c.heap, 2, (88, "Q", size)),
            (c.heap, 14, (80, "Q", size)),
            (c.heap, 6, (56, "I", 600), (60, "I", MIB)),
        ]
        for allocate, *args in forms:
            handle = allocate(*args)
            assert handle and c.sizes()[0] == GIB - size and not allocate(*args)
            c.free(handle)
        handle = c.heap(2, (88, "Q", size))
        c.call(0x4A, 184, (0, "I", c.client), (8, "I", 3), (44, "I", handle))
        assert c.sizes()[0] == GIB


def graphics_and_cuda_draw_on_one_budget():
    cuda, graphics = Cuda(), rm.Client()
    block = cuda.alloc(600 * MIB)
    assert not graphics.heap(2, (88, "Q", 600 * MIB))
    cuda.free(block)
    assert graphics.heap(2, (88, "Q", 600 * MIB)) and not cuda.alloc(600 * MIB)


def host_memory_and_address_ranges_are_not_charged():
    c = rm.Client()
    assert c.memory(2 * GIB, kind=0x3E)
    assert c.heap(2, (88, "Q", 2 * GIB), (56, "I", 1 << 25))
    assert c.heap(2, (88, "Q", 2 * GIB), (52, "I", 0x80000))
    assert c.sizes()[0] == GIB


def freeing_a_parent_frees_its_descendants():
    for ancestor, left in (("subdevice", 100), ("device", 0), ("client", 0)):
        c = rm.Client()
        assert c.memory(100 * MIB) and all(c.memory(MIB, c.subdevice) for _ in range(300))
        c.free(getattr(c, ancestor))
        assert free_now() == GIB - left * MIB
        if ancestor != "client":
            c.free(c.client)


def a_bad_argument_gets_the_drivers_own_answer():
    c = rm.Client()
    for address in (0, 8):
        assert rm.libc.ioctl(c.fd, rm.request(0x2B, 48), ctypes.c_void_p(address)) == -1
        assert ctypes.get_errno() == errno.EFAULT
    names = (0, "I", c.client), (4, "I", c.device), (12, "I", 0x40)
    assert rm.field(c.call(0x2B, 48, *names), 40) == 0x56
    assert rm.libc.ioctl(999, 0x5401, rm.block(64)) == -1 and ctypes.get_errno() == errno.EBADF
    assert c.sizes()[0] == GIB


def of_two_racers_exactly_one_wins():
    gate, wins = forking.Barrier(2), forking.Array("i", 1000)

    def race():
        cuda = Cuda()
        for turn in range(len(wins)):
            gate.wait(30)
            block = cuda.alloc(600 * MIB)
            gate.wait(30)
            if block:
                with wins.get_lock():
                    wins[turn] += 1
                cuda.free(block)

    finish(in_child(race), in_child(race))
    assert set(wins) == {1}


def threads_and_forks_leave_no_drift():
    cuda, done = Cuda(), threading.Event()
    before = cuda.info()[0]

    def churn(seed):
        cuda.use(0)
        sizes = random.Random(seed)
        while not done.is_set():
            if block := cuda.alloc(sizes.randrange(1, 400 * MIB)):
                cuda.free(block)

    with ThreadPoolExecutor(8) as threads:
        running = [threads.submit(churn, seed) for seed in range(8)]
        for _ in range(50):
            subprocess.run(["true"], check=True)
        done.set()
        [each.result() for each in running]
    assert cuda.info()[0] == before


def a_forked_child_has_its_own_account():
    c = rm.Client()
    block = c.memory(600 * MIB)

    def child():
        assert not c.memory(600 * MIB) and c.memory(400 * MIB) and c.sizes()[0] == 24 * MIB

    finish(in_child(child))
    assert c.sizes()[0] == 424 * MIB
    c.free(block)
    assert c.sizes()[0] == GIB


def exec_returns_the_charge():
    assert Cuda().alloc(900 * MIB)
    os.execv(
        sys.executable,
        [sys.executable, "-c", "from workloads import guarded as g; assert g.free_now() == g.GIB"],
    )


def closing_the_guards_descriptor_harms_nothing():
    cuda = Cuda()
    assert cuda.alloc(600 * MIB)
    links = {fd: os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}
    (ledger,) = (int(fd) for fd, path in links.items() if path.endswith("/ledger"))
    with tempfile.TemporaryFile() as own:
        os.dup2(own.fileno(), ledger)
        assert not cuda.alloc(600 * MIB) and cuda.alloc(100 * MIB) and own.read() == b""
    check = "from workloads import guarded as g; assert g.free_now() < 324 * g.MIB"
    subprocess.run([sys.executable, "-c", check], check=True)


def kills_leak_nothing(kills=500):
    c, chance = rm.Client(), random.Random(12)

    def start():
        if (pid := os.fork()) == 0:
            try:
                while True:
                    if block := c.memory(chance.randrange(1, 500 * MIB)):
                        if chance.random() < 0.5:
                            assert c.share(block)
                        c.free(block)
            finally:
                os._exit(1)
        return pid

    running = [start() for _ in range(3)]
    for kill in range(kills + len(running)):
        time.sleep(chance.random() / 1000)
        pid = running.pop(chance.randrange(len(running)))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        if kill < kills:
            running.append(start())
    assert c.sizes()[0] == GIB and c.memory(GIB)


def the_programs_own_locks_and_its_allocations_do_not_fail_each_other():
    def work(file):
        c, done = rm.Client(), threading.Event()

        def lock():
            while not done.is_set():
                fcntl.lockf(file, fcntl.LOCK_EX)
                time.sleep(0)
                fcntl.lockf(file, fcntl.LOCK_UN)

        with ThreadPoolExecutor(1) as thread:
            locking = thread.submit(lock)
            try:
                for _ in range(5000):
                    block = c.memory(2 * MIB)
                    assert block
                    c.free(block)
            finally:
                done.set()
            locking.result()

    with tempfile.TemporaryFile() as file:
        finish(*(in_child(lambda: work(file)) for _ in range(2)))


def a_stopped_process_holds_up_nobody():
    c, chance = rm.Client(), random.Random(13)

    def churn():
        while True:
            c.sizes()
            block = c.memory(2 * MIB)
            assert c.share(block) and not c.memory(2 * GIB)
            c.free(block)

    # The simulator has a lock of its own, for allocations that reach it, so this one is refused.
    def carry_on():
        assert c.sizes()[0] >= GIB - 4 * MIB and not c.memory(2 * GIB)

    child = in_child(churn)
    try:
        for _ in range(200):
            time.sleep(chance.random() / 1000)
            os.kill(child.pid, signal.SIGSTOP)
            assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
            other = in_child(carry_on)
            other.join(20)
            assert other.exitcode == 0
            os.kill(child.pid, signal.SIGCONT)
    finally:
        child.kill()


def a_dead_process_is_charged_until_its_child_closes_the_drivers_files():
    may_close, closed, may_end = (forking.Event() for _ in range(3))

    def parent():
        assert rm.Client().memory(600 * MIB)
        if os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        may_close.wait(60)
        for fd in os.listdir("/proc/self/fd"):
            if "/nvidia" in os.path.realpath(f"/proc/self/fd/{fd}"):
                os.close(int(fd))
        closed.set()
        may_end.wait(60)
        os._exit(0)

    c, killed = rm.Client(), in_child(parent)
    try:
        until(lambda: killed.exitcode, pause=0.01)
        assert not c.memory(600 * MIB)
        may_close.set()
        assert closed.wait(60) and c.sizes()[0] == GIB and c.memory(GIB)
    finally:
        may_close.set()
        may_end.set()


def three_hundred_processes_start_at_once():
    gate = forking.Barrier(301)

    def start():
        gate.wait(120)
        assert rm.Client().memory(2 * MIB)
        gate.wait(120)
        gate.wait(120)

    children = [in_child(start) for _ in range(300)]
    gate.wait(120)
    gate.wait(120)
    assert free_now() == GIB - 600 * MIB
    gate.wait(120)
    finish(*children)


def users_share_one_budget():
    def other_user():
        os.setuid(1024)
        assert not Cuda().alloc(600 * MIB) and Cuda().alloc(200 * MIB)

    # As in a pod.
    limit_file().with_name("ledger").chmod(0o666)
    assert Cuda().alloc(600 * MIB)
    finish(in_child(other_user))


def an_inner_share_can_only_lower_the_limit():
    def inner(share, program):
        command = [
            sys.executable,
            "-c",
            f"from workloads.guarded import *; cuda = Cuda(); {program}",
        ]
        return subprocess.call([TRANCHE, "run", "--memory", share, "--", *command])

    assert inner("2Gi", "pass") == 125
    assert inner("50%", "assert cuda.info()[1] == 512 * MIB and not cuda.alloc(512 * MIB)") == 0
    assert Cuda().alloc(600 * MIB)
    assert inner("100%", "assert not cuda.alloc(600 * MIB) and cuda.alloc(200 * MIB)") == 0


def the_environment_cannot_be_changed_from_under_it():
    os.environ.pop("LD_PRELOAD")
    assert Cuda().info()[1] == GIB


def a_damaged_limit_means_no_memory():
    cuda = Cuda()
    block = cuda.alloc(MIB)
    sound = limit_file().read_text()
    replace_limit(lambda _: "tranche-limit 1\n")
    assert not cuda.alloc(MIB)
    cuda.free(block)
    replace_limit(lambda _: sound)
    assert cuda.alloc(MIB)


def a_limit_whose_file_has_gone_still_holds():
    cuda = Cuda()
    limit_file().unlink()
    time.sleep(0.15)
    assert cuda.alloc(600 * MIB) and not cuda.alloc(600 * MIB)


def after_a_raise_free_memory_never_exceeds_the_total():
    cuda = Cuda()
    change_limit(GIB, 4 * GIB)
    assert cuda.info() == (GIB, GIB) and Card().memory().total == 4 * GIB
    assert cuda.alloc(3500 * MIB) and cuda.info() == (free_now(), GIB)


def after_a_raise_no_expandable_segment_is_filled_at_once():
    """It grows a segment as PyTorch does: every piece is made before the first is mapped."""
    cuda, piece = Cuda(), ctypes.c_size_t(20 * MIB)

    def tensor(pieces):
        made = [ctypes.c_uint64() for _ in range(pieces)]
        for count, handle in enumerate(made):
            if not cuda.may("cuMemCreate", ctypes.byref(handle), piece, rm.block(32)):
                for earlier in made[:count]:
                    cuda.must("cuMemRelease", earlier)
                return False
        cuda.must("cuMemSetAccess", ctypes.c_uint64(), ctypes.c_size_t(), rm.block(12), 0)
        return True

    change_limit(GIB, 4 * GIB)
    assert not tensor(52) and all(tensor(51) for _ in range(3))
