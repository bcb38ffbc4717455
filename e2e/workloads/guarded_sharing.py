"""More programs for `test_guard.py`: memory that passes between processes, and managed memory."""

import ctypes
import os
import resource
import signal
import socket

from support import GIB, MIB, rm
from support.cuda import Cuda
from workloads.guarded import finish, forking, free_now, in_child


def managed(cuda, size):
    pointer = ctypes.c_uint64()
    status = cuda.api.cuMemAllocManaged(ctypes.byref(pointer), ctypes.c_size_t(size), 1)
    return None if status else pointer


def exported_memory_is_charged_once_until_its_last_descriptor_closes():
    c = rm.Client()
    for export in (c.export, c.export_one):
        block = c.memory(600 * MIB)
        first, second = export(block), export(block)
        copy = os.dup(first)
        c.free(block)
        for fd in (first, second, copy):
            assert c.sizes()[0] == 424 * MIB and not c.memory(600 * MIB)
            os.close(fd)
        assert c.sizes()[0] == GIB


def a_place_that_is_filled_anew_lets_go_of_its_old_block():
    c, fd = rm.Client(), None
    for place in (0, 1, 0, 0, 1):
        block = c.memory(300 * MIB)
        fd = c.export(block, fd, place)
        c.free(block)
    assert c.sizes()[0] == 424 * MIB


def an_import_outlives_the_descriptor_and_the_maker():
    ours, theirs = socket.socketpair()

    def maker():
        c = rm.Client()
        socket.send_fds(theirs, [b"x"], [c.export(c.memory(600 * MIB))])
        os.kill(os.getpid(), signal.SIGKILL)

    in_child(maker).join()
    c = rm.Client()
    (fd,) = socket.recv_fds(ours, 1, 1)[1]
    handle = c.import_from(fd)
    os.close(fd)
    assert c.sizes()[0] == 424 * MIB
    open_before = len(os.listdir("/proc/self/fd"))
    c.free(handle)
    assert c.sizes()[0] == GIB and len(os.listdir("/proc/self/fd")) == open_before - 1


def imports_never_use_up_the_programs_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    c = rm.Client()
    fd = c.export(c.memory(MIB))
    for _ in range(100):
        c.import_from(fd)
    assert len(os.listdir("/proc/self/fd")) <= 35


def memory_opened_by_its_handle_stays_charged_until_its_holders_go():
    c, opened = rm.Client(), forking.Event()
    block = c.memory(600 * MIB)
    assert c.share(block)

    def holder():
        other = rm.Client()
        first, _second = other.open(c.client, block), other.open(c.client, block)
        other.free(first)
        opened.set()
        signal.pause()

    child = in_child(holder)
    assert opened.wait(30)
    c.free(block)
    assert c.sizes()[0] == 424 * MIB
    child.kill()
    child.join()
    assert c.sizes()[0] == GIB


def a_shared_block_that_nobody_took_goes_with_its_maker():
    def maker():
        c = rm.Client()
        os.close(c.export(c.memory(600 * MIB)))
        assert c.sizes()[0] == 424 * MIB

    finish(in_child(maker))
    assert free_now() == GIB


def managed_memory_is_charged_until_it_is_freed():
    cuda = Cuda()
    first = managed(cuda, 600 * MIB)
    assert first and not managed(cuda, 600 * MIB) and not cuda.alloc(600 * MIB)
    before = cuda.info()[0]
    cuda.free(first)
    assert cuda.info()[0] == before + 600 * MIB


def deep_binding_does_not_get_past():
    cuda = Cuda(mode=os.RTLD_DEEPBIND)
    assert cuda.info()[1] == GIB and not cuda.alloc(GIB)
