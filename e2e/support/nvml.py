"""The card's own figures, from NVML."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint, c_ulonglong, c_void_p


class Memory(ctypes.Structure):
    _fields_ = [("version", c_uint)] + [
        (name, c_ulonglong) for name in ("total", "reserved", "free", "used")
    ]


class Process(ctypes.Structure):
    _fields_ = [("pid", c_uint), ("bytes", c_ulonglong), ("instances", c_uint * 2)]


class NoCard(Exception):
    pass


class Card:
    def __init__(self, index=0):
        try:
            self.nvml = ctypes.CDLL("libnvidia-ml.so.1")
        except OSError as error:
            raise NoCard("there is no NVIDIA driver") from error
        self.handle = c_void_p()
        find = self.nvml.nvmlDeviceGetHandleByIndex_v2
        if status := self.nvml.nvmlInit_v2() or find(index, byref(self.handle)):
            raise NoCard(f"NVML gives error {status} for card {index}")

    def uuid(self):
        text = ctypes.create_string_buffer(96)
        assert self.nvml.nvmlDeviceGetUUID(self.handle, text, len(text)) == 0
        return text.value.decode()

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
    """While it is entered, keeps the highest value under each key that `sample` gives.

    An error in `sample` is raised on leaving, since the peaks would be too low.
    """

    def __init__(self, sample):
        self.sample, self.done = sample, False

    def note(self):
        for key, value in self.sample().items():
            self[key] = max(value, self.get(key, 0))

    def watch(self):
        self.note()
        while not self.done:
            time.sleep(0.002)
            self.note()

    def __enter__(self):
        self.thread = ThreadPoolExecutor(1)
        self.watching = self.thread.submit(self.watch)
        return self

    def __exit__(self, *_):
        self.done = True
        self.thread.shutdown()
        self.watching.result()
