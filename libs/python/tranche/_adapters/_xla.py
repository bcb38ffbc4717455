"""JAX and TensorFlow are told to use CUDA's default pool, and get the proxy pool in its place."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from .._native import library


class Xla(NamedTuple):
    """One framework's copy of XLA."""

    library_index: int
    """Its index in the native library's `XLA_LIBRARIES`."""
    variable: str
    allocator: str

    def attach(self) -> None:
        library().tranche_python_serve_xla(self.library_index)
        os.environ[self.variable] = self.allocator

    def off_pool_reason(
        self, has_gpu: Callable[[], bool], has_backend: Callable[[], bool]
    ) -> str | None:
        if library().tranche_python_serve_xla(self.library_index):
            return None
        if os.environ.get(self.variable) != self.allocator:
            return f"{self.variable} was changed from {self.allocator}"
        if has_gpu():
            return "it started with another allocator"
        return "it runs without a GPU" if has_backend() else None
