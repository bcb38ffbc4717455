"""The ways of taking memory through CUDA.

Each route is a generator. It yields after each piece that it takes, ends when it is refused, and
leaves in `undo` what gives the pieces back.
"""

import ctypes
import multiprocessing
import os
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from support import GIB, MIB
from support.cuda import Cuda
from support.rm import block, field

PIECE = c_size_t(256 * MIB)
NO_FLAGS = c_uint64(0)
PTX = b".version 7.0\n.target sm_70\n.address_size 64\n"


def on_this_card(size=32):
    """Properties for pinned memory on device 0 that can be exported to a descriptor."""
    return block(size, (0, "i", 1), (4, "i", 1), (8, "i", 1))


def repeat(cuda, undo, make, free, *args):
    while cuda.may(make, byref(handle := c_uint64()), *args):
        undo.callback(cuda.must, free, handle)
        yield handle


def context_alone(undo):
    Cuda()
    yield


def plain(undo, mode=ctypes.DEFAULT_MODE):
    cuda = Cuda(mode=mode)
    for size in (256 * MIB, 16 * MIB, 2 * MIB):
        yield from repeat(cuda, undo, "cuMemAlloc_v2", "cuMemFree_v2", c_size_t(size))


def deepbind(undo):
    yield from plain(undo, os.RTLD_DEEPBIND)


def small_blocks(undo):
    yield from repeat(Cuda(), undo, "cuMemAlloc_v2", "cuMemFree_v2", c_size_t(MIB + 512))


def pitch(undo):
    shape = byref(c_size_t()), c_size_t(16385), c_size_t(8192), 4
    yield from repeat(Cuda(), undo, "cuMemAllocPitch_v2", "cuMemFree_v2", *shape)


def arrays(undo):
    shape = block(24, (0, "Q", 8192), (8, "Q", 8192), (16, "I", 0x20), (20, "I", 1))
    yield from repeat(Cuda(), undo, "cuArrayCreate_v2", "cuArrayDestroy", shape)


def mipmaps(undo):
    shape = block(40, (0, "Q", 8192), (8, "Q", 8192), (24, "I", 0x20), (28, "I", 1))
    yield from repeat(Cuda(), undo, "cuMipmappedArrayCreate", "cuMipmappedArrayDestroy", shape, 8)


def from_pool(cuda, undo, pool):
    undo.callback(cuda.must, "cuMemPoolTrimTo", pool, c_size_t(0))
    undo.callback(cuda.must, "cuCtxSynchronize")
    yield from repeat(cuda, undo, "cuMemAllocFromPoolAsync", "cuMemFree_v2", PIECE, pool, None)


def stream_ordered(undo):
    cuda, pool = Cuda(), c_void_p()
    cuda.must("cuDeviceGetDefaultMemPool", byref(pool), 0)
    yield from from_pool(cuda, undo, pool)


def explicit_pool(undo):
    cuda, pool = Cuda(), c_void_p()
    cuda.must("cuMemPoolCreate", byref(pool), on_this_card(88))
    yield from from_pool(cuda, undo, pool)


def graph_nodes(undo):
    cuda = Cuda()
    undo.callback(cuda.must, "cuDeviceGraphMemTrim", 0)
    undo.callback(cuda.must, "cuCtxSynchronize")
    while True:
        graph, node, runnable = c_void_p(), c_void_p(), c_void_p()
        wanted = block(120, (0, "i", 1), (8, "i", 1), (104, "Q", PIECE.value))
        cuda.must("cuGraphCreate", byref(graph), 0)
        if not (
            cuda.may("cuGraphAddMemAllocNode", byref(node), graph, None, c_size_t(0), wanted)
            and cuda.may("cuGraphInstantiateWithFlags", byref(runnable), graph, NO_FLAGS)
            and cuda.may("cuGraphLaunch", runnable, None)
        ):
            return
        cuda.must("cuCtxSynchronize")
        undo.callback(cuda.must, "cuMemFreeAsync", c_uint64(field(wanted, 112, "Q")), None)
        yield


def handles(undo):
    yield from repeat(Cuda(), undo, "cuMemCreate", "cuMemRelease", PIECE, on_this_card(), NO_FLAGS)


def released(cuda):
    """Handles that are released as soon as the caller has made something of them."""
    while cuda.may("cuMemCreate", byref(handle := c_uint64()), PIECE, on_this_card(), NO_FLAGS):
        yield handle
        cuda.must("cuMemRelease", handle)


def mapped_then_released(undo):
    cuda = Cuda()
    for handle in released(cuda):
        start = c_uint64()
        cuda.must("cuMemAddressReserve", byref(start), PIECE, c_size_t(0), NO_FLAGS, NO_FLAGS)
        cuda.must("cuMemMap", start, PIECE, c_size_t(0), handle, NO_FLAGS)
        undo.callback(cuda.must, "cuMemUnmap", start, PIECE)
        yield


def export(cuda, handle):
    cuda.must("cuMemExportToShareableHandle", byref(fd := c_int()), handle, 1, NO_FLAGS)
    return fd.value


def exported_then_released(undo):
    cuda = Cuda()
    for handle in released(cuda):
        undo.callback(os.close, export(cuda, handle))
        yield


def exported_pools(undo):
    cuda = Cuda()
    while True:
        pool, fd, pointer = c_void_p(), c_int(), c_uint64()
        cuda.must("cuMemPoolCreate", byref(pool), on_this_card(88))
        cuda.must("cuMemPoolExportToShareableHandle", byref(fd), pool, 1, NO_FLAGS)
        undo.callback(os.close, fd.value)
        if got := cuda.may("cuMemAllocFromPoolAsync", byref(pointer), PIECE, pool, None):
            cuda.must("cuMemPoolExportPointer", block(64), pointer)
            cuda.must("cuMemFree_v2", pointer)
        cuda.must("cuMemPoolDestroy", pool)
        if not got:
            return
        yield


class IpcHandle(ctypes.Structure):
    _fields_ = [("opaque", ctypes.c_ubyte * 64)]


def start_holder(undo, hold):
    """Another process of the pool, which calls `hold` on its end of a pipe until it is killed."""

    def serve():
        cuda = Cuda()
        while True:
            theirs.send("ready")
            hold(cuda, theirs)

    ours, theirs = multiprocessing.Pipe()
    holder = multiprocessing.get_context("fork").Process(target=serve)
    holder.start()
    theirs.close()
    undo.callback(holder.join)
    undo.callback(holder.kill)
    ours.recv()
    return ours


def imported_by_another(undo):
    from multiprocessing.reduction import recv_handle, send_handle

    def hold(cuda, pipe):
        fd = recv_handle(pipe)
        cuda.must("cuMemImportFromShareableHandle", byref(c_uint64()), c_void_p(fd), 1)
        os.close(fd)

    holder, cuda = start_holder(undo, hold), Cuda()
    for handle in released(cuda):
        send_handle(holder, fd := export(cuda, handle), None)
        os.close(fd)
        yield holder.recv()


def legacy_ipc(undo):
    def hold(cuda, pipe):
        handle = IpcHandle.from_buffer_copy(pipe.recv())
        cuda.must("cuIpcOpenMemHandle_v2", byref(c_uint64()), handle, 1)

    holder, cuda = start_holder(undo, hold), Cuda()
    while pointer := cuda.alloc(PIECE.value):
        cuda.must("cuIpcGetMemHandle", byref(handle := IpcHandle()), pointer)
        holder.send(bytes(handle))
        holder.recv()
        cuda.free(pointer)
        yield


def stack(undo):
    cuda, size = Cuda(), 2048
    undo.callback(cuda.must, "cuCtxSetLimit", 0, c_size_t(1024))
    while cuda.may("cuCtxSetLimit", 0, c_size_t(size)):
        size += 1024
        yield


def device_heap(undo):
    """A context's heap is made once, at its first launch, so each size takes a new context."""
    source = PTX + (
        b".extern .func (.param .b64 r) malloc(.param .b64 n);\n.global .u64 kept;\n"
        b".visible .entry k() { .reg .b64 p; .param .b64 n; .param .b64 r; st.param.b64 [n], 64;"
        b" call (r), malloc, (n); ld.param.b64 p, [r]; st.global.u64 [kept], p; ret; }"
    )
    cuda = Cuda(device=None)
    for size in range(GIB, 12 * GIB, GIB):
        context, module, kernel = c_void_p(), c_void_p(), c_void_p()
        cuda.must("cuCtxCreate_v2", byref(context), 0, 0)
        worked = (
            cuda.may("cuCtxSetLimit", 2, c_size_t(size))
            and cuda.may("cuModuleLoadData", byref(module), source)
            and cuda.may("cuModuleGetFunction", byref(kernel), module, b"k")
            and cuda.api.cuLaunchKernel(kernel, *[1] * 6, 0, None, None, None) == 0
        )
        if worked:
            yield
        cuda.must("cuCtxDestroy_v2", context)
        if not worked:
            return


def module_globals(undo):
    cuda, source = Cuda(), PTX + b".visible .global .b8 big[268435456];"
    for module in repeat(cuda, undo, "cuModuleLoadData", "cuModuleUnload", source):
        if not cuda.may("cuModuleGetGlobal_v2", byref(c_uint64()), None, module, b"big"):
            return
        yield


def contexts(undo):
    yield from repeat(Cuda(), undo, "cuCtxCreate_v2", "cuCtxDestroy_v2", 0, 0)


def managed(undo):
    cuda = Cuda()
    for size in (100 * MIB, 6 * MIB, MIB):
        while pointer := cuda.alloc_managed(size):
            undo.callback(cuda.free, pointer)
            cuda.must("cuMemsetD8_v2", pointer, 1, c_size_t(size))
            cuda.must("cuCtxSynchronize")
            yield


def nccl(undo):
    Cuda()
    api = ctypes.CDLL("libnccl.so.2")
    group = c_void_p()
    assert api.ncclCommInitAll(byref(group), 1, None) == 0
    undo.callback(api.ncclCommDestroy, group)
    while api.ncclMemAlloc(byref(pointer := c_void_p()), PIECE) == 0:
        undo.callback(api.ncclMemFree, pointer)
        yield


ROUTES = [
    *(context_alone, plain, deepbind, small_blocks, pitch, arrays, mipmaps, stream_ordered),
    *(explicit_pool, graph_nodes, handles, mapped_then_released, exported_then_released),
    *(exported_pools, imported_by_another, legacy_ipc, stack, device_heap, module_globals),
    *(contexts, managed, nccl),
]
