"""What holds the memory: its largest blocks, the peak of a piece of code, and a log."""

from __future__ import annotations

import ctypes
import operator
import os
from typing import NamedTuple

from . import _native
from ._controls import format_size, ordinal
from ._native import HOLDERS, library


class Block(NamedTuple):
    """A block that has not been freed."""

    size: int
    framework: str
    """One of `FRAMEWORKS`, or "other" for `empty` and the C functions."""
    device: int
    address: int

    def __str__(self) -> str:
        return (
            f"{format_size(self.size)} of {self.framework} "
            f"at {self.address:#x} on GPU {self.device}"
        )


def largest_blocks(count: int = 10, device: int | None = None) -> list[Block]:
    """The largest blocks that are live, largest first, on one device or on all."""
    if operator.index(count) < 0:
        raise ValueError(f"{count} is not a number of blocks; give 0 or more")
    blocks: list[Block] = []
    for each in _native.devices() if device is None else [ordinal(device)]:
        blocks += _largest_on(each, count)
    return sorted(blocks, key=lambda block: -block.size)[:count]


def _largest_on(device: int, count: int) -> list[Block]:
    """The list grows until it has room, so a large count costs no more than there are blocks."""
    room = min(count, 4096)
    while True:
        found = (ctypes.c_uint64 * 3 * room)()
        length = _native.call_for_output("python_largest_blocks", device, found, room)
        if length < room or room == count:
            return [Block(size, HOLDERS[by], device, at) for at, size, by in found[:length]]
        room = min(count, room * 16)


class Watch:
    """Follows every allocation of the process during a `with` block. `watch` makes one."""

    def __init__(self, log: str | os.PathLike[str] | None = None) -> None:
        self._log = log
        self._number: int | None = None
        self._peaks: tuple[int, ...] = ()

    def __enter__(self) -> Watch:  # noqa: PYI034
        if self._number is not None:
            raise RuntimeError("this watch is in use; call tranche.watch() for another")
        start = library().tranche_python_watch
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        descriptor = -1 if self._log is None else os.open(self._log, flags, 0o666)
        number = ctypes.c_size_t()
        start(number, descriptor)
        self._number = number.value
        return self

    def __exit__(self, *_: object) -> None:
        self._peaks = self.peaks
        number, self._number = self._number, None
        library().tranche_python_unwatch(number)

    @property
    def peaks(self) -> tuple[int, ...]:
        """The most bytes that were live on each device, with those from before the block."""
        if self._number is None:
            return self._peaks
        devices = _native.devices() if _native.has_cuda_started() else ()
        read = _native.call_for_output
        return tuple(read("python_watched_peak", self._number, device) for device in devices)

    @property
    def peak(self) -> int:
        """The highest of `peaks`."""
        return max(self.peaks, default=0)


def watch(log: str | os.PathLike[str] | None = None) -> Watch:
    """For a `with` statement. With `log`, it writes each allocation and free to that CSV file."""
    return Watch(log)
