"""JAX."""

from __future__ import annotations

import os

from jax._src import xla_bridge

from ._xla import Xla

_XLA = Xla("jax", "XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")


def has_started() -> bool:
    return "cuda" in xla_bridge._backends


def attach() -> None:
    _XLA.attach()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def off_pool_reason() -> str | None:
    return _XLA.off_pool_reason(has_started, lambda: bool(xla_bridge._backends))
