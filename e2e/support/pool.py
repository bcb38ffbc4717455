"""libtranche.so through its C ABI, and streams whose work can be held up and checked."""

import ctypes
import threading
from ctypes import byref, c_double, c_int, c_size_t, c_uint32, c_uint64, c_void_p

from . import LIBRARIES
from .cuda import Cuda

INVALID, OUT_OF_MEMORY, NO_DRIVER, NOT_A_BLOCK, UNSUPPORTED = 1, 2, 3, 4, 5
FIGURES = ["live", "peak_live", "held", "peak_held", "limit", "headroom", "backend", "started"]
BACKENDS = ["virtual", "default-pool", "current-pool", "new-pool", "given-pool", "plain"]
PER_THREAD, ANY_STREAM = 2, 2**64 - 1
NON_BLOCKING = 1


class Pool:
    def __init__(self):
        self.api = ctypes.CDLL(LIBRARIES / "libtranche.so")
        self.api.tranche_last_error.restype = ctypes.c_char_p

    def status(self, function, *args):
        """Numbers are passed as 64 bits, which does for an int too."""
        kinds = {int: c_uint64, float: c_double}
        args = [kinds[type(arg)](arg) if type(arg) in kinds else arg for arg in args]
        return getattr(self.api, f"tranche_{function}")(*args)

    def error(self):
        return self.api.tranche_last_error().decode()

    def must(self, function, *args):
        assert self.status(function, *args) == 0, f"{function}: {self.error()}"

    def get(self, function, *args):
        result = c_uint64()
        self.must(function, byref(result), *args)
        return result.value

    def figure(self, name, device=0):
        return self.get("get", device, FIGURES.index(name))

    def alloc(self, size, stream=0, device=0):
        """None if there is no room."""
        block = c_uint64()
        status = self.status("alloc", byref(block), size, device, stream)
        assert status in (0, OUT_OF_MEMORY), self.error()
        return block.value or None

    def free(self, block, stream=0):
        self.must("free", block, stream)


class Gpu(Cuda):
    def __init__(self, device=0):
        super().__init__(device)
        self.words = iter(range(self.make("cuMemHostAlloc", c_size_t(1 << 16), 3), 1 << 63, 4))

    def make(self, function, *args):
        result = c_void_p()
        self.must(function, byref(result), *args)
        return result.value

    def stream(self):
        return self.make("cuStreamCreate", NON_BLOCKING)

    def destroy(self, stream):
        self.must("cuStreamDestroy_v2", c_void_p(stream))

    def finish(self, stream=None):
        if stream is None:
            self.must("cuCtxSynchronize")
        else:
            self.must("cuStreamSynchronize", c_void_p(stream))

    def hold_up(self, stream, seconds=0.3):
        """Stops a stream for a while, and gives a word that is not zero once that is over."""
        word = c_uint32.from_address(next(self.words))
        word.value = 0
        address = c_uint64(ctypes.addressof(word))
        self.must("cuStreamWaitValue32_v2", c_void_p(stream), address, 1, 0)
        timer = threading.Timer(seconds, lambda: setattr(word, "value", 1))
        timer.daemon = True
        timer.start()
        return word

    def fill(self, block, value, stream=0, size=4096):
        self.must("cuMemsetD32Async", c_uint64(block), value, c_size_t(size // 4), c_void_p(stream))

    def peek(self, block, stream=0):
        """A word that will hold the block's first, once the stream has got that far."""
        word = c_uint32.from_address(next(self.words))
        place = c_void_p(ctypes.addressof(word))
        self.must("cuMemcpyDtoHAsync_v2", place, c_uint64(block), c_size_t(4), c_void_p(stream))
        return word

    def read(self, block, stream=0):
        word = self.peek(block, stream)
        self.finish(stream)
        return word.value

    def begin_capture(self, stream):
        self.must("cuStreamBeginCapture_v2", c_void_p(stream), c_int(0))

    def end_capture(self, stream):
        """Gives the graph ready to run, with nothing else left of it."""
        graph = c_void_p()
        self.must("cuStreamEndCapture", c_void_p(stream), byref(graph))
        runnable = self.make("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        self.must("cuGraphDestroy", graph)
        return c_void_p(runnable)
