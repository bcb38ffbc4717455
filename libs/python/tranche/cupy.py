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
_HOLDER = _native.HOLDERS.index("cupy")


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
    limit = min(_figure("limit"), _own_figure("limit"))
    raise cupy.cuda.memory.OutOfMemoryError(size, _figure("held"), limit) from cause


_METHOD = _Method(b"tranche_malloc", _native.address_of("cupy_allocator"), _METH_O, None)
# The function reads this for as long as it exists, which may be longer than this module does.
_call_python("Py_IncRef", None, (py_object, _METHOD))


def _figure(name: str) -> int:
    return _controls.figure(name, cupy.cuda.runtime.getDevice())


def _own_figure(name: str) -> int:
    return _native.call_for_output(f"python_holder_{name}", cupy.cuda.runtime.getDevice(), _HOLDER)


class MemoryPool:
    """The methods of `cupy.cuda.MemoryPool`, for the current device.

    Every instance stands for CuPy's part of the shared allocator. Idle memory counts as CuPy's.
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
        return _own_figure("live")

    def free_bytes(self) -> int:
        return max(_figure("held") - _figure("live"), 0)

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        """Limits CuPy's arrays, and no other framework's. As in CuPy, zero means no limit."""
        if size is not None and fraction is not None:
            raise ValueError("give a size or a fraction, not both")
        if fraction is not None and not 0 <= fraction <= 1:
            raise ValueError(f"the fraction {fraction} is not from 0 to 1")
        if size is not None and size < 0:
            raise ValueError(f"the size {size} is negative")
        text = f"{fraction:.9f}" if fraction else f"{int(size)}B" if size else ""
        device = cupy.cuda.runtime.getDevice()
        _native.library().tranche_python_set_holder_limit(device, _HOLDER, text.encode())

    def get_limit(self) -> int:
        limit = _own_figure("limit")
        return 0 if limit == _native.SIZE_MAX else limit
