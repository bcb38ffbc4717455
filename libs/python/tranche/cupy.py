"""The shared allocator, with the interface of CuPy's own memory pool."""

from __future__ import annotations

import ctypes
import gc
import warnings
from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_char_p, c_int, c_void_p, py_object
from typing import Any

import cupy
from cupy_backends.cuda import stream as _streams

from . import _controls, _native
from ._errors import Error

__all__ = ["MemoryPool"]

_METH_O = 8


class _Method(ctypes.Structure):
    """PyMethodDef"""

    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


def _call_python(name: str, result: Any, *arguments: tuple[Any, object]) -> Any:
    """Calls Python's C API with a new prototype, because `ctypes.pythonapi` is shared."""
    kinds, values = zip(*arguments)
    return PYFUNCTYPE(result, *kinds)((name, ctypes.pythonapi))(*values)


def _current_stream_function() -> int:
    capsule = (py_object, _streams.__pyx_capi__["get_stream_ptr"])
    signature = _call_python("PyCapsule_GetName", c_char_p, capsule)
    if not signature.startswith(b"intptr_t (int)"):
        raise Error(f"this release of CuPy is not supported: its get_stream_ptr is {signature!r}")
    return int(_call_python("PyCapsule_GetPointer", c_void_p, capsule, (c_char_p, signature)))


_unchecked_malloc = cupy.cuda.memory.CFunctionAllocator(
    _current_stream_function(),
    _native.address_of("cupy_malloc"),
    _native.address_of("cupy_free"),
    None,
).malloc


def _retry_or_raise(size: int) -> Any:
    gc.collect()
    if (memory := _unchecked_malloc(size)).ptr:
        return memory
    cause = _native.last_error(0)
    if not str(cause).startswith("out of memory"):
        raise cause
    stats = _stats()
    raise cupy.cuda.memory.OutOfMemoryError(size, stats.held, stats.limit) from cause


_METHOD = _Method(b"tranche_malloc", _native.address_of("cupy_allocator"), _METH_O, None)
# The function reads this for as long as it exists, which may be longer than this module does.
_call_python("Py_IncRef", None, (py_object, _METHOD))


def _stats() -> _controls.DeviceStats:
    return _controls.device_stats(cupy.cuda.runtime.getDevice())


class MemoryPool:
    """The methods of `cupy.cuda.MemoryPool`, for the current device.

    Every instance stands for the shared allocator, so its figures and limit cover every framework.
    """

    malloc: Callable[[int], Any] = _call_python(
        "PyCFunction_NewEx",
        py_object,
        (c_void_p, ctypes.addressof(_METHOD)),
        (py_object, (_unchecked_malloc, _retry_or_raise)),
        (c_void_p, None),
    )

    def free_all_blocks(self, stream: object = None) -> None:
        """Gives back every free page, whichever stream freed it."""
        _controls.shrink(cupy.cuda.runtime.getDevice())

    def free_all_free(self) -> None:
        warnings.warn("use free_all_blocks", DeprecationWarning, stacklevel=2)
        self.free_all_blocks()

    def n_free_blocks(self) -> int:
        """Free memory can be joined at any time, so it counts as one block."""
        return int(self.free_bytes() > 0)

    def used_bytes(self) -> int:
        return _stats().live

    def free_bytes(self) -> int:
        return _stats().idle

    def total_bytes(self) -> int:
        return _stats().held

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        """As in CuPy, a limit of zero means no limit."""
        if size is not None and fraction is not None:
            raise ValueError("give a size or a fraction, not both")
        if fraction is not None and not 0 <= fraction <= 1:
            raise ValueError(f"the fraction {fraction} is not from 0 to 1")
        limit = float(fraction) if fraction else int(size or 0)
        _controls.set_limit(limit or None, cupy.cuda.runtime.getDevice())

    def get_limit(self) -> int:
        """The lowest of the allocator's limit, the pod's limit and the card's size."""
        return _stats().limit
