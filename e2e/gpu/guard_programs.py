"""Programs that `tests/gpu/test_guard.py` runs under a limit of 2 GiB. Each fails by an assertion."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p

from gpu.cuda_routes import NO_FLAGS, IpcHandle, export, on_this_card
from support import GIB, MIB, until
from support.cuda import Cuda
from support.limit import change_limit


def managed_memory_in_cupy():
    import cupy

    # Its pool frees its cache and tries again only if it is told that there is no memory.
    pool = cupy.cuda.MemoryPool(cupy.cuda.malloc_managed)
    pool.malloc(900 * MIB)
    block = pool.malloc(1100 * MIB)
    try:
        pool.malloc(GIB)
    except cupy.cuda.memory.OutOfMemoryError:
        assert int(cupy.ones(1000).sum()) == 1000 and block.ptr
    else:
        raise AssertionError("it was granted")


def managed_memory_in_the_runtime():
    import torch

    torch.cuda.is_available()
    with open("/proc/self/maps") as maps:
        runtime = ctypes.CDLL(re.search(r"/\S*libcudart\S*", maps.read())[0])
    assert runtime.cudaMallocManaged(byref(c_void_p()), c_size_t(3 * GIB), 1) == 2
    assert runtime.cudaMallocManaged(byref(c_void_p()), c_size_t(GIB), 1) == 0


def expandable_segments_after_a_raise():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    import torch

    def tensor(size):
        return torch.ones(size, dtype=torch.uint8, device="cuda")

    tensor(MIB)
    change_limit(2 * GIB, 40 * GIB)
    assert torch.cuda.mem_get_info() == (2 * GIB, 2 * GIB)
    try:
        tensor(30 * GIB)
    except torch.OutOfMemoryError:
        assert all(smaller[-1] == 1 for smaller in [tensor(GIB) for _ in range(30)])
    else:
        raise AssertionError("it was granted")


def offer(connection):
    cuda, peer, handle, named = (
        Cuda(),
        socket.socket(fileno=int(connection)),
        c_uint64(),
        IpcHandle(),
    )
    cuda.must("cuMemCreate", byref(handle), c_size_t(600 * MIB), on_this_card(), NO_FLAGS)
    cuda.must("cuIpcGetMemHandle", byref(named), cuda.alloc(400 * MIB))
    socket.send_fds(peer, [bytes(named)], [export(cuda, handle)])
    peer.recv(1)


def take(connection):
    cuda, peer = Cuda(), socket.socket(fileno=int(connection))
    named, (fd,), *_ = socket.recv_fds(peer, 64, 1)
    handle, pointer, named = c_uint64(), c_uint64(), IpcHandle.from_buffer_copy(named)

    def take_both():
        return [
            cuda.may("cuMemImportFromShareableHandle", byref(handle), c_void_p(fd), 1),
            cuda.may("cuIpcOpenMemHandle_v2", byref(pointer), named, 1),
        ]

    free = cuda.info()[0]
    in_the_way = cuda.alloc(free - 300 * MIB)
    assert take_both() == [False, False]
    cuda.free(in_the_way)
    assert take_both() == [True, True] and cuda.info()[0] == free - 1000 * MIB
    cuda.must("cuMemRelease", handle)
    cuda.must("cuIpcCloseMemHandle", pointer)
    assert cuda.info()[0] == free


def die_and_leave_a_child(closed):
    """The child closes the files whose names match, says so, and waits for its input to end."""
    assert Cuda().alloc(400 * MIB)
    parent = os.getpid()
    if os.fork():
        os.kill(parent, signal.SIGKILL)
    until(lambda: os.getppid() != parent)
    for fd in os.listdir("/proc/self/fd"):
        if re.search(closed, os.path.realpath(f"/proc/self/fd/{fd}")):
            os.close(int(fd))
    print(flush=True)
    sys.stdin.read()
    os._exit(0)


def a_dead_process_is_charged_while_the_driver_keeps_its_memory():
    cuda = Cuda()
    free, pipes = cuda.info()[0], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    for closed, is_kept in [
        ("/dev/nvidia(ctl|-uvm)", True),
        ("/dev/nvidia(ctl|[0-9])", True),
        ("/dev/nvidia", False),
    ]:
        command = [sys.executable, "-m", __spec__.name, "die_and_leave_a_child", closed]
        with subprocess.Popen(command, **pipes) as process:
            assert process.stdout.readline() and process.wait() == -signal.SIGKILL
            assert (cuda.info()[0] < free - 400 * MIB) == is_kept, closed
        until(lambda: cuda.info()[0] == free, 20)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
