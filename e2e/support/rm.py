"""The kernel driver's ioctls made by hand, as Vulkan and OpenGL make them. For the simulated GPU."""

import ctypes
import itertools
import os
import struct

from support.cuda import Cuda

NO_MEMORY = 0x51
SYS_IOCTL = 16
libc = ctypes.CDLL(None, use_errno=True)


def block(size, *fields):
    """A structure of `size` bytes. Each field is an offset, a `struct` format and a value."""
    buffer = ctypes.create_string_buffer(size)
    for offset, form, value in fields:
        value = ctypes.addressof(value) if isinstance(value, ctypes.Array) else value
        struct.pack_into(form, buffer, offset, value)
    return buffer


def field(buffer, offset, form="I"):
    return struct.unpack_from(form, buffer, offset)[0]


def request(number, size):
    return ctypes.c_ulong(0xC0004600 | size << 16 | number)


def open_control():
    return os.open(os.environ["SIMULATED_GPU_DEV"] + "/nvidiactl", os.O_RDWR)


class Client:
    def __init__(self, wrapped=False, card=0):
        Cuda(device=None)
        self.fd = open_control()
        self.wrapped, self.handles = wrapped, itertools.count(1)
        self.client = field(self.call(0x2B, 48, (12, "I", 0x41)), 8)
        self.device = self.alloc(self.client, 0x80, block(56, (0, "I", card)))
        self.subdevice = self.alloc(self.device, 0x2080, block(4))

    def call(self, number, size, *fields):
        argument = outer = block(size, *fields)
        if self.wrapped:
            outer = block(16, (0, "I", number), (4, "I", size), (8, "Q", argument))
            number, size = 211, 16
        assert libc.ioctl(self.fd, request(number, size), outer) == 0
        return argument

    def make(self, number, size, parent, handle_at, status_at, *fields):
        """The new object's handle, or None if there is no memory for it."""
        handle = next(self.handles)
        names = (0, "I", self.client), (4, "I", parent), (handle_at, "I", handle)
        status = field(self.call(number, size, *names, *fields), status_at)
        assert status in (0, NO_MEMORY), hex(status)
        return None if status else handle

    def alloc(self, parent, kind, parameters, size=48):
        fields = (12, "I", kind), (16, "Q", parameters)
        return self.make(0x2B, size, parent, 8, {48: 40, 32: 28}[size], *fields)

    def memory(self, size, parent=None, kind=0x40, form=48):
        return self.alloc(parent or self.device, kind, block(128, (64, "Q", size)), form)

    def heap(self, function, *fields):
        return self.make(0x4A, 184, self.device, 44, 20, (8, "I", function), *fields)

    def free(self, handle):
        assert field(self.call(0x29, 16, (0, "I", self.client), (8, "I", handle)), 12) == 0

    def control(self, target, command, parameters):
        names = (0, "I", self.client), (4, "I", target), (8, "I", command)
        answer = self.call(0x2A, 32, *names, (16, "Q", parameters), (24, "I", len(parameters)))
        assert field(answer, 28) in (0, NO_MEMORY), hex(field(answer, 28))
        return field(answer, 28) == 0

    def export(self, handle, fd=None, place=0):
        fd = fd or open_control()
        what = (76, "I", handle), (2124, "H", 1), (2126, "H", place)
        assert self.control(self.client, 0x3D0B, block(2128, (0, "I", fd), *what))
        return fd

    def export_one(self, handle):
        fd = open_control()
        assert self.control(self.client, 0x3D05, block(24, (12, "I", handle), (16, "I", fd)))
        return fd

    def import_from(self, fd, place=0):
        """The new handle, or None if there is no memory for it."""
        handle = next(self.handles)
        what = (4, "I", self.device), (8, "I", handle), (648, "H", 1), (650, "H", place)
        return (
            handle if self.control(self.client, 0x3D0C, block(652, (0, "I", fd), *what)) else None
        )

    def share(self, handle):
        return field(self.call(0x35, 24, (0, "I", self.client), (4, "I", handle)), 20) == 0

    def open(self, client, handle):
        return self.make(0x34, 28, self.device, 8, 24, (12, "I", client), (16, "I", handle))

    def sizes(self):
        """Free and total bytes, by the older form of the query."""
        entries = block(16, (0, "I", 0x16), (8, "I", 0x8))
        assert self.control(self.subdevice, 0x20801301, block(16, (0, "I", 2), (8, "Q", entries)))
        return field(entries, 4) << 10, field(entries, 12) << 10

    def on_card(self):
        """What the whole card has lost, by the driver's own answer, which the guard does not see."""
        entries = block(16, (0, "I", 0x16), (8, "I", 0x9))
        parameters = block(16, (0, "I", 2), (8, "Q", entries))
        names = (0, "I", self.client), (4, "I", self.subdevice), (8, "I", 0x20801301)
        argument = block(32, *names, (16, "Q", parameters), (24, "I", 16))
        assert libc.syscall(SYS_IOCTL, self.fd, request(0x2A, 32), argument) == 0
        return field(entries, 12) - field(entries, 4) << 10
