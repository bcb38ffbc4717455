"""Telling the user, once, what the shared allocator does not do."""

from __future__ import annotations

import contextlib
import sys
import warnings

_given: set[str] = set()


def notify(message: str) -> None:
    """It never raises, because the program would have worked without Tranche."""
    if message in _given:
        return
    _given.add(message)
    try:
        warnings.warn_explicit(message, RuntimeWarning, "tranche", 0)
    except RuntimeWarning:
        with contextlib.suppress(OSError, ValueError):
            print(f"tranche: {message}", file=sys.stderr)
