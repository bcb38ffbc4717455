"""The card's own figures, from NVML."""

import ctypes
import threading
import time
from ctypes import byref, c_uint, c_ulonglong, c_void_p


class Memory(ctypes.Structure):
    _fields_ = [("version", c_uint)] + [
        (name, c_ulonglong) for name in ("total", "reserved", "free", "used")
    ]


class Process(ctypes.Structure):
    _fields_ = [("pid", c_uint), ("bytes", c_ulonglong), ("instances", c_uint * 2)]


class Card:
    def __init__(self, index=0):
        self.nvml = ctypes.CDLL("libnvidia-ml.so.1")
        self.handle = c_void_p()
        assert self.nvml.nvmlInit_v2() == 0
        assert self.nvml.nvmlDeviceGetHandleByIndex_v2(index, byref(self.handle)) == 0

    def memory(self):
        memory = Memory(version=ctypes.sizeof(Memory) | 2 << 24)
        assert self.nvml.nvmlDeviceGetMemoryInfo_v2(self.handle, byref(memory)) == 0
        return memory

    def processes(self):
        """Bytes by process id."""
        held = {}
        for kind in ("Graphics", "Compute"):
            found, count = (Process * 1024)(), c_uint(1024)
            ask = getattr(self.nvml, f"nvmlDeviceGet{kind}RunningProcesses_v3")
            assert ask(self.handle, byref(count), found) == 0
            held |= {process.pid: process.bytes for process in found[: count.value]}
        return held


class Peaks(dict):
    """While it is entered, keeps the highest value under each key that `sample` gives."""

    def __init__(self, sample):
        self.sample, self.done = sample, False
        self.thread = threading.Thread(target=self.watch)

    def note(self):
        for key, value in self.sample().items():
            self[key] = max(value, self.get(key, 0))

    def watch(self):
        while not self.done:
            self.note()
            time.sleep(0.002)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.done = True
        self.thread.join()
