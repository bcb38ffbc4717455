"""CuPy. Its default memory pool is replaced too, so code that configures that reaches us."""

from __future__ import annotations

import os

import cupy

from .. import _native
from .._errors import Error
from .._notices import notify
from ..cupy import MemoryPool
from ._wrapping import call_before


def has_started() -> bool:
    return _native.has_cuda_started() and bool(cupy.get_default_memory_pool().used_bytes())


def attach() -> None:
    if os.environ.get("CUPY_GPU_MEMORY_LIMIT"):
        raise Error(
            "CUPY_GPU_MEMORY_LIMIT is set, and applies only to CuPy's own allocator; "
            "set TRANCHE_POOL_LIMIT instead"
        )
    own_pool = cupy.get_default_memory_pool()
    if cupy.cuda.get_allocator() != own_pool.malloc:
        raise Error(f"its allocator was set to {cupy.cuda.get_allocator()!r}")
    pool = MemoryPool()
    cupy.cuda.set_allocator(pool.malloc)
    cupy._default_memory_pool = pool
    if _native.has_cuda_started():
        own_pool.free_all_blocks()

    def leave_for_hook(_hook: object) -> None:
        """Only CuPy's own pool calls a memory hook."""
        if cupy.cuda.get_allocator() is MemoryPool.malloc:
            cupy.cuda.set_allocator(own_pool.malloc)
            cupy._default_memory_pool = own_pool
            notify("cupy uses its own allocator from now on: the program has a MemoryHook")

    call_before(cupy.cuda.MemoryHook, "__enter__", leave_for_hook)


def off_pool_reason() -> str | None:
    allocator = cupy.cuda.get_allocator()
    return None if allocator is MemoryPool.malloc else f"its allocator was set to {allocator!r}"
