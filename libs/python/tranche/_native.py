"""libtranche.so, through ctypes. A test compares the numbers and types here with tranche.h."""

from __future__ import annotations

import ctypes
import functools
import gc
import os
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

from ._errors import Error, NoDriverError, OutOfMemoryError

ALL_DEVICES = -1
ANY_STREAM = 2**64 - 1
SIZE_MAX = 2**64 - 1
MAX_HOLDERS = 16

# `enum tranche_backend` and `enum tranche_figure`, in the order of their numbers.
BACKENDS = ("virtual", "default-pool", "current-pool", "new-pool", "given-pool", "plain")
FIGURES = ("live", "peak_live", "held", "peak_held", "limit", "headroom", "backend", "started")
# `Holder` in the library, but for PyTorch's cache, which is shown as PyTorch.
HOLDERS = ("other", "cupy", "jax", "numba", "rmm", "tensorflow", "tensorrt", "torch")

# By `enum tranche_status`. Any other status is a plain `Error`.
_EXCEPTIONS: dict[int, type[Exception]] = {1: ValueError, 2: OutOfMemoryError, 3: NoDriverError}

# The argument types of the functions whose status is raised as an exception.
_CHECKED: dict[str, list[Any]] = {
    "buffer_new": [POINTER(c_void_p), c_size_t, c_int],
    "defragment": [c_int],
    "get": [POINTER(c_uint64), c_int, c_int],
    "python_alloc": [POINTER(c_void_p), c_size_t, c_uint32, c_int, c_void_p, c_uint8],
    "python_check": [],
    "python_check_addresses": [],
    "python_cuda_pool": [POINTER(c_void_p), c_int, c_uint8],
    "python_current_device": [POINTER(c_int)],
    "python_device_count": [POINTER(c_size_t), c_int],
    "python_holder_limit": [POINTER(c_uint64), c_int, c_uint8],
    "python_holder_live": [POINTER(c_uint64), c_int, c_uint8],
    "python_largest_blocks": [POINTER(c_size_t), c_int, c_void_p, c_size_t],
    "python_live_by_holder": [POINTER(c_uint64 * MAX_HOLDERS), c_int],
    "python_set_headroom": [c_int, c_char_p],
    "python_set_holder_limit": [c_int, c_uint8, c_char_p],
    "python_set_limit": [c_int, c_char_p],
    "python_unwatch": [c_size_t],
    "python_watch": [POINTER(c_size_t), c_int],
    "python_watched_peak": [POINTER(c_uint64), c_size_t, c_int],
    "reset_peaks": [c_int],
    "set_backend": [c_int, c_int, c_void_p],
    "set_limit": [c_int, c_size_t],
    "set_stack_reserve": [c_int],
    "shrink": [c_int],
    "torch_install": [],
}
# The result and argument types of the others.
_UNCHECKED: dict[str, tuple[Any, list[Any]]] = {
    "buffer_drop": (None, [c_void_p]),
    "free": (c_int, [c_void_p, c_void_p]),
    "last_error": (c_char_p, []),
    "python_serve_xla": (c_bool, [c_uint8]),
    "torch_direct": (None, [c_bool]),
}


@functools.cache
def library() -> ctypes.CDLL:
    """Loads it from inside the package, or from where a pod has it."""
    package = os.path.dirname(os.path.abspath(__file__))
    paths = [os.path.join(package, folder, "libtranche.so") for folder in (".", "../..")]
    path = next(filter(os.path.exists, paths), paths[0])
    try:
        loaded = ctypes.CDLL(path)
    except OSError as error:
        raise Error(f"the allocator's library cannot be loaded: {error}") from error
    for name, arguments in _CHECKED.items():
        function = getattr(loaded, f"tranche_{name}")
        function.argtypes = arguments
        function.errcheck = _raise_status
    for name, (result, arguments) in _UNCHECKED.items():
        function = getattr(loaded, f"tranche_{name}")
        function.argtypes = arguments
        function.restype = result
    return loaded


def _raise_status(status: int, *_: object) -> int:
    if status:
        raise last_error(status)
    return status


def last_error(status: int) -> Exception:
    message = library().tranche_last_error().decode(errors="replace")
    return _EXCEPTIONS.get(status, Error)(message)


def call_for_output(function: str, *arguments: object) -> int:
    """Calls a function whose first argument is the place for its result, and returns that."""
    found = getattr(library(), f"tranche_{function}")
    result = found.argtypes[0]._type_()
    found(result, *arguments)
    return int(result.value or 0)


def allocate(function: str, *arguments: object) -> int:
    """Like `call_for_output`, but it collects garbage and tries again if memory runs out."""
    try:
        return call_for_output(function, *arguments)
    except OutOfMemoryError:
        gc.collect()
    return call_for_output(function, *arguments)


def address_of(function: str) -> int:
    return ctypes.cast(getattr(library(), f"tranche_{function}"), c_void_p).value or 0


def has_cuda_started() -> bool:
    return call_for_output("python_device_count", 0) > 0


def current_device() -> int:
    """The device of the current context, or else the first."""
    return call_for_output("python_current_device")


def devices() -> range:
    """Starts CUDA, though no context."""
    return range(call_for_output("python_device_count", 1))
