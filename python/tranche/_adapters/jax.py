"""JAX. It is told to use CUDA's default pool, and is given ours when it asks for that."""

from __future__ import annotations

import os

from jax._src import xla_bridge

from .._native import library

_LIBRARY = 0
_ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"


def has_started() -> bool:
    return "cuda" in xla_bridge._backends


def attach() -> None:
    library().tranche_python_serve_xla(_LIBRARY)
    os.environ.update({_ALLOCATOR: "cuda_async", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"})


def departure() -> str | None:
    if library().tranche_python_serve_xla(_LIBRARY):
        return None
    if os.environ.get(_ALLOCATOR) != "cuda_async":
        return f"{_ALLOCATOR} was changed from cuda_async"
    if has_started():
        return "it started with another allocator"
    return "it runs without a GPU" if xla_bridge._backends else None
