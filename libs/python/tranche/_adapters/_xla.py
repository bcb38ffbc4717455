"""JAX and TensorFlow are told to use CUDA's default pool, and get a proxy pool in its place."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from .._errors import Error
from .._native import HOLDERS, library


class Xla(NamedTuple):
    """One framework's copy of XLA."""

    framework: str
    variable: str
    allocator: str

    def attach(self) -> None:
        chosen = os.environ.get(self.variable, "")
        if chosen.lower() not in ("", "default", self.allocator):
            raise Error(f"{self.variable} is set to {chosen}")
        self.has_asked()
        os.environ[self.variable] = self.allocator

    def off_pool_reason(
        self, has_gpu: Callable[[], bool], has_backend: Callable[[], bool]
    ) -> str | None:
        if self.has_asked():
            return None
        if os.environ.get(self.variable) != self.allocator:
            return f"{self.variable} was changed from {self.allocator}"
        if has_gpu():
            return "it started with another allocator"
        return "it runs without a GPU" if has_backend() else None

    def has_asked(self) -> bool:
        """Whether it has asked for its pool yet. From the first call on, it gets a proxy pool."""
        return bool(library().tranche_python_serve_xla(HOLDERS.index(self.framework)))
