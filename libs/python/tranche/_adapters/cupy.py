"""CuPy. Its default memory pool is replaced too, so code that configures that reaches us."""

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
        raise Error(
            "CUPY_GPU_MEMORY_LIMIT is set, and applies only to CuPy's own allocator; "
            "set TRANCHE_POOL_LIMIT instead"
        )
    pool = MemoryPool()
    cupy.cuda.set_allocator(pool.malloc)
    # CuPy's own memory pool gives back what it has cached when it is dropped.
    cupy._default_memory_pool = pool


def off_pool_reason() -> str | None:
    allocator = cupy.cuda.get_allocator()
    return None if allocator is MemoryPool.malloc else f"its allocator was set to {allocator!r}"
