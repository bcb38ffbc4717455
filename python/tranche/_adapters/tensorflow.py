"""TensorFlow. It is told to use CUDA's default pool, and is given ours when it asks for that."""

from __future__ import annotations

import os

from tensorflow.python.eager import context

from .._native import library

_LIBRARY = 1
_ALLOCATOR = "TF_GPU_ALLOCATOR"


def has_started() -> bool:
    current = context.context_safe()
    return current is not None and bool(current._initialized) and current.num_gpus() > 0


def attach() -> None:
    library().tranche_python_serve_xla(_LIBRARY)
    os.environ[_ALLOCATOR] = "cuda_malloc_async"


def departure() -> str | None:
    if library().tranche_python_serve_xla(_LIBRARY):
        return None
    if os.environ.get(_ALLOCATOR) != "cuda_malloc_async":
        return f"{_ALLOCATOR} was changed from cuda_malloc_async"
    if has_started():
        return "it started with another allocator"
    current = context.context_safe()
    return "it runs without a GPU" if current is not None and current._initialized else None
