"""CUDA's driver API through ctypes, for the real driver and the simulated one alike."""

import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p

OUT_OF_MEMORY = 2


class Cuda:
    def __init__(self, device=0, mode=ctypes.DEFAULT_MODE):
        self.api = ctypes.CDLL("libcuda.so.1", mode)
        self.must("cuInit", 0)
        if device is not None:
            self.use(device)

    def must(self, function, *args):
        status = getattr(self.api, function)(*args)
        assert status == 0, f"{function} gave {status}"

    def may(self, function, *args):
        """Makes a call that may run out of memory, and says whether it worked."""
        status = getattr(self.api, function)(*args)
        assert status in (0, OUT_OF_MEMORY), f"{function} gave {status}"
        return status == 0

    def use(self, device):
        context = c_void_p()
        self.must("cuDevicePrimaryCtxRetain", byref(context), device)
        self.must("cuCtxSetCurrent", context)

    def alloc(self, size):
        pointer = c_uint64()
        return pointer if self.may("cuMemAlloc_v2", byref(pointer), c_size_t(size)) else None

    def alloc_managed(self, size):
        pointer = c_uint64()
        return pointer if self.may("cuMemAllocManaged", byref(pointer), c_size_t(size), 1) else None

    def free(self, pointer):
        self.must("cuMemFree_v2", pointer)

    def info(self):
        """Free and total bytes."""
        free, total = c_size_t(), c_size_t()
        self.must("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value
