"""TensorFlow."""

from __future__ import annotations

from tensorflow.python.eager import context

from ._xla import Xla

_XLA = Xla(1, "TF_GPU_ALLOCATOR", "cuda_malloc_async")


def has_started() -> bool:
    return _is_initialized() and context.context_safe().num_gpus() > 0


def attach() -> None:
    _XLA.attach()


def off_pool_reason() -> str | None:
    return _XLA.off_pool_reason(has_started, _is_initialized)


def _is_initialized() -> bool:
    current = context.context_safe()
    return current is not None and bool(current._initialized)
