"""TensorRT. Each runtime and builder is given the allocator as it is made."""

from __future__ import annotations

import functools
import sys
from typing import Any

import tensorrt

from .. import _native
from .._errors import Error

_HOLDER = _native.HOLDERS.index("tensorrt")


class Allocator(tensorrt.IGpuAsyncAllocator):
    def allocate_async(self, size: int, alignment: int, stream: int, flags: int) -> int:
        # The bindings declare the last two in one order and call them in the other. The flags are 0
        # or 1, which as streams both mean the default one.
        stream = max(int(stream or 0), int(flags or 0))
        try:
            device = _native.current_device()
            return _native.allocate("python_alloc", size, alignment, device, stream, _HOLDER)
        except (Error, ValueError) as error:
            print(f"tranche: TensorRT was refused memory: {error}", file=sys.stderr)
            return 0

    def deallocate_async(self, memory: int, stream: int) -> bool:
        return not _native.library().tranche_free(memory, stream)


def has_started() -> bool:
    """Nothing lists its runtimes, but each of them starts CUDA."""
    return _native.has_cuda_started()


def attach() -> None:
    allocator = Allocator()
    for kind in (tensorrt.Runtime, tensorrt.Builder):
        kind.__init__ = _with_allocator(kind.__init__, allocator)


def off_pool_reason() -> str | None:
    """The property that would tell can only be written."""
    return None


def _with_allocator(construct: Any, allocator: Allocator) -> Any:
    @functools.wraps(construct)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        self.gpu_allocator = allocator

    return wrapper
