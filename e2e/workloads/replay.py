"""Replays ioctls that were recorded on an H200 (driver 580) through the guard. See gpu/record.py."""

import ctypes
import lzma
import struct

from support import MIB, rm

# Objects that cost the card memory which NVML gives to no process.
OVERHEADS = (0x9067, 0x90F1)


def replay(path, skipped_classes=()):
    """Gives what the guard has counted, beside the recorded figures, at each mark."""
    client, driver = rm.Client(), ctypes.CDLL("libcuda.so.1")
    with lzma.open(path, "rt") as lines:
        for first, *rest in map(str.split, lines):
            if first == "nvml":
                free, total = client.sizes()
                yield total - free, *map(int, rest)
                continue
            number = int(first)
            asked, parameters, answer, answered = (bytearray.fromhex(part[1:]) for part in rest)
            parameters = ctypes.create_string_buffer(bytes(parameters), 128)
            if number == 0x2B:
                if rm.field(asked, 12) in skipped_classes:
                    continue
                for argument in (asked, answer):
                    struct.pack_into("Q", argument, 16, ctypes.addressof(parameters))
            sizes = map(ctypes.c_size_t, (number, len(answer), len(answered)))
            driver.simulatedAnswer(
                next(sizes), bytes(answer), next(sizes), bytes(answered), next(sizes)
            )
            argument = ctypes.create_string_buffer(bytes(asked), len(asked))
            assert rm.libc.ioctl(client.fd, rm.request(number, len(asked)), argument) == 0
            assert argument.raw == answer


def process_figures(path):
    marks = [(counted // MIB, nvml // MIB) for counted, nvml, _ in replay(path, OVERHEADS)]
    assert len(marks) > 3 and all(counted == nvml for counted, nvml in marks), marks


def card_figures(path):
    marks = [(counted, card) for counted, _, card in replay(path)]
    assert all(card <= counted <= card + 16 * MIB for counted, card in marks if counted), marks
