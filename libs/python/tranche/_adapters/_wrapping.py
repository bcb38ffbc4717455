"""Learning of a call to a framework."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def call_before(owner: object, name: str, step: Callable[..., None]) -> None:
    """Has `step` see the arguments of each call to a function, if this release has that one."""
    function = getattr(owner, name, None)
    if owner is None or function is None:
        return

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        step(*args, **kwargs)
        return function(*args, **kwargs)

    setattr(owner, name, wrapper)
