"""Memory from the shared allocator that belongs to no framework."""

from __future__ import annotations

import ctypes
import operator
from typing import Any, NoReturn

from . import _native
from ._controls import ordinal

_DLPACK_CUDA = 2


class Buffer:
    """Uninitialised bytes on a GPU, ready on every stream. `empty` makes one.

    The memory lasts as long as this object, or any array that was made from it.
    """

    def __init__(self, nbytes: int, device: int | None = None) -> None:
        self.nbytes = operator.index(nbytes)
        if not 0 <= self.nbytes < 2**63:
            raise ValueError(
                f"{nbytes} is not a valid size; give a number of bytes from 0 to 2**63 - 1"
            )
        self.device = _native.current_device() if device is None else ordinal(device)
        self._owner = _native.allocate("buffer_new", self.nbytes, self.device)
        self.ptr = ctypes.c_uint64.from_address(self._owner).value
        self._drop = _native.library().tranche_buffer_drop

    def __del__(self) -> None:
        if hasattr(self, "_drop"):
            self._drop(self._owner)

    def __repr__(self) -> str:
        return f"<tranche.Buffer of {self.nbytes} bytes at {self.ptr:#x} on GPU {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tranche.Buffer cannot be copied or pickled; make an array of it first")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.ptr, False)
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": data}

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a tranche.Buffer can only be shared where it is, not copied")
        # This kind of function is called with the interpreter's lock held.
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_bool)
        make_capsule = prototype(_native.address_of("buffer_capsule"))
        is_versioned = max_version is not None and max_version[0] >= 1
        return make_capsule(self._owner, is_versioned)


def empty(nbytes: int, device: int | None = None) -> Buffer:
    """Allocates uninitialised memory, by default on the current device."""
    return Buffer(nbytes, device)
