"""The releases of each framework that its adapter has been checked against."""

from __future__ import annotations

import importlib
import os
import re
import sys
from typing import NamedTuple

ANY_VERSION = "TRANCHE_ANY_VERSION"


class Versions(NamedTuple):
    module: str
    """The module that has the `__version__`."""
    oldest: tuple[int, int]
    newest: tuple[int, int]


SUPPORTED = {
    "cupy": Versions("cupy", (14, 0), (14, 2)),
    "jax": Versions("jax", (0, 6), (0, 12)),
    "numba": Versions("numba_cuda", (0, 24), (0, 30)),
    "rmm": Versions("rmm", (25, 6), (26, 10)),
    "tensorflow": Versions("tensorflow", (2, 16), (2, 22)),
    "tensorrt": Versions("tensorrt", (10, 0), (11, 4)),
    "torch": Versions("torch", (2, 8), (2, 16)),
}


def why_unsupported(framework: str) -> str | None:
    """For a framework that has been imported. A build that names no version is given a try."""
    module, oldest, newest = SUPPORTED[framework]
    # That package puts its own module in the place of Numba's.
    if framework == "numba" and module not in str(sys.modules["numba.cuda"].__file__):
        return "Tranche needs the package numba-cuda"
    text = str(getattr(importlib.import_module(module), "__version__", ""))
    found = re.match(r"(\d+)\.(\d+)", text)
    if not found:
        return None
    version = (int(found[1]), int(found[2]))
    if oldest <= version <= newest:
        return None
    supported = " to ".join(".".join(map(str, each)) for each in (oldest, newest))
    reason = f"Tranche supports versions {supported}, and this is {text}"
    if version < oldest:
        return reason
    names = os.environ.get(ANY_VERSION, "").lower().replace(",", " ").split()
    return None if framework in names else f"{reason}; to try it, set {ANY_VERSION}={framework}"
