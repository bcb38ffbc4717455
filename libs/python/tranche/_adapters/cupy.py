"""CuPy. Its default pool is replaced too, so that code which steers that one steers ours."""

from __future__ import annotations

import os

import cupy

from .. import _native
from .._errors import Error
from ..cupy import MemoryPool


def has_started() -> bool:
    return _native.has_cuda_started() and bool(cupy.get_default_memory_pool().used_bytes())


def attach() -> None:
    if os.environ.get("CUPY_GPU_MEMORY_LIMIT"):
        raise Error("CUPY_GPU_MEMORY_LIMIT is for its own pool; use TRANCHE_POOL_LIMIT instead")
    pool = MemoryPool()
    cupy.cuda.set_allocator(pool.malloc)
    # The old pool gives back what it has cached as it goes.
    cupy._default_memory_pool = pool


def departure() -> str | None:
    allocator = cupy.cuda.get_allocator()
    return None if allocator is MemoryPool.malloc else f"its allocator was set to {allocator!r}"
