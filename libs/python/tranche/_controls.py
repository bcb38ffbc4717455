"""Reading the allocator's figures, and configuring it. A device of None means every device."""

from __future__ import annotations

import ctypes
import numbers
import operator
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from . import _native
from ._native import BACKENDS, library

# A smaller number of bytes is far more likely to be a mistake than to be meant.
_SMALLEST_AMOUNT = 2**20


class _Figures(NamedTuple):
    live: int
    """In blocks that have not been freed."""
    peak_live: int
    held: int
    """Taken from the card."""
    peak_held: int
    limit: int
    """The lowest of the allocator's limit, the pod's limit and the card's size."""
    headroom: int
    backend: str


class DeviceStats(_Figures):
    """What the allocator has on one device. Sizes are in bytes."""

    by_framework: Mapping[str, int] = MappingProxyType({})
    """The live bytes of each framework that has any, most first."""

    @property
    def idle(self) -> int:
        """Held, and not live."""
        return self.held - self.live

    def __str__(self) -> str:
        live, peak_live, held, peak_held, limit, headroom = map(format_size, self[:6])
        summary = f"{live} live (peak {peak_live}), {held} held (peak {peak_held}), limit {limit}"
        if self.headroom:
            summary += f", headroom {headroom}"
        if self.backend != "virtual":
            summary += f", backend {self.backend}"
        holders = (
            f"  {name:<11}{format_size(size):>10}" for name, size in self.by_framework.items()
        )
        return "\n".join([summary, *holders])


def format_size(size: int) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size} B"


def device_stats(device: int) -> DeviceStats:
    figures = {name: figure(name, device) for name in DeviceStats._fields}
    stats = DeviceStats(
        live=figures["live"],
        peak_live=figures["peak_live"],
        # The figures are read one by one, and another thread may free memory in between.
        held=max(figures["held"], figures["live"]),
        peak_held=figures["peak_held"],
        limit=figures["limit"],
        headroom=figures["headroom"],
        backend=BACKENDS[figures["backend"]],
    )
    totals = (ctypes.c_uint64 * _native.MAX_HOLDERS)()
    library().tranche_python_live_by_holder(totals, device)
    holders = sorted(zip(_native.HOLDERS, totals), key=lambda holder: -holder[1])
    stats.by_framework = {name: live for name, live in holders if live}
    return stats


def figure(name: str, device: int) -> int:
    return _native.call_for_output("get", device, _native.FIGURES.index(name))


def shrink(device: int | None = None) -> None:
    """Waits for streams to finish with what they have freed, and gives back every free page."""
    library().tranche_shrink(ordinal(device))


def defragment(device: int | None = None) -> None:
    """Puts the free pages side by side. The allocator also does this before it runs out."""
    library().tranche_defragment(ordinal(device))


def reset_peaks(device: int | None = None) -> None:
    """Starts the peak figures again from the present ones."""
    library().tranche_reset_peaks(ordinal(device))


def set_limit(limit: float | str | None, device: int | None = None) -> None:
    """Limits the allocator to so many bytes, to a fraction (0.5), or to "4Gi" or "50%".

    None lifts the limit. A fraction is of the pod's limit, or else of the card. Live blocks are
    left alone.
    """
    if limit is None:
        library().tranche_set_limit(ordinal(device), _native.SIZE_MAX)
    else:
        library().tranche_python_set_limit(ordinal(device), _size_text(limit))


def set_headroom(headroom: float | str, device: int | None = None) -> None:
    """Leaves this much free for libraries that do not use the allocator. Write it as a limit."""
    library().tranche_python_set_headroom(ordinal(device), _size_text(headroom))


def set_backend(backend: str | int, device: int | None = None) -> None:
    """Chooses where a device's blocks come from, before its first allocation.

    It is "virtual", "default-pool", "current-pool", "new-pool", "plain", or a CUmemoryPool handle.
    """
    if not isinstance(backend, str):
        library().tranche_set_backend(ordinal(device), BACKENDS.index("given-pool"), int(backend))
        return
    name = backend.strip().lower().replace("_", "-")
    known = [other for other in BACKENDS if other != "given-pool"]
    if name not in known:
        raise ValueError(f"the backend {backend!r} is not one of {', '.join(known)}")
    library().tranche_set_backend(ordinal(device), BACKENDS.index(name), None)


def set_stack_reserve(keep: bool) -> None:
    """With False, contexts start with no stack reserve. Call it before any has started.

    That is unsafe for kernels whose stack the compiler cannot size: those with recursion, alloca
    or indirect calls.
    """
    library().tranche_set_stack_reserve(bool(keep))


def ordinal(device: int | None) -> int:
    """The library's number for a device argument."""
    if device is None:
        return _native.ALL_DEVICES
    if not 0 <= operator.index(device) < 2**31:
        raise ValueError(f"there is no GPU {device}; GPUs are numbered from 0")
    return operator.index(device)


def _size_text(size: object) -> bytes:
    """Writes a size as a pod's annotation would."""
    if isinstance(size, str):
        return size.replace("\0", "\\0").encode(errors="replace")
    if isinstance(size, bool) or not isinstance(size, numbers.Real):
        raise TypeError(f"{size!r} is not a size; write bytes, a fraction, or text such as '4Gi'")
    if not isinstance(size, numbers.Integral) and 0 <= float(size) <= 1:
        return f"{abs(float(size)):.9f}".encode()
    # 4e9 and 1.5 * 2**30 are amounts, but 4 and 1.5 could be anything.
    if 0 < float(size) < _SMALLEST_AMOUNT:
        raise ValueError(
            f"{size} has no unit, and is too small to be a number of bytes; "
            f"write '{size}Gi', '{size}Mi' or '{size}%'"
        )
    return f"{float(size):.0f}B".encode()
