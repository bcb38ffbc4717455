"""PyTorch. The library changes its native allocator in place."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from .. import _options
from .._errors import Error
from .._native import library

_SWITCH = {"": False, "0": False, "off": False, "false": False, "1": True, "on": True, "true": True}


def has_started() -> bool:
    return bool(torch.cuda.is_initialized())


def attach() -> None:
    if torch.version.cuda is None:
        return
    if reason := off_pool_reason():
        raise Error(reason)
    keep_cache = _keeps_cache()
    library().tranche_torch_install()
    library().tranche_torch_direct(not keep_cache)
    for name in ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"):
        if hasattr(torch._C, name):
            setattr(torch._C, name, _with_cache(getattr(torch._C, name)))


def off_pool_reason() -> str | None:
    if torch.version.cuda is None:
        return "this build has no CUDA"
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return (
            f"its allocator backend is {backend}, and Tranche needs the native one; "
            "remove the backend option from PYTORCH_CUDA_ALLOC_CONF"
        )
    return None


def _keeps_cache() -> bool:
    if _options.torch_cache is not None:
        return _options.torch_cache
    text = os.environ.get("TRANCHE_TORCH_CACHE", "")
    keep_cache = _SWITCH.get(text.strip().lower())
    if keep_cache is None:
        raise Error(f"TRANCHE_TORCH_CACHE: {text!r} is neither on nor off")
    return keep_cache


def _with_cache(record_history: Callable[..., Any]) -> Callable[..., Any]:
    """Only tensors in PyTorch's own cache have a history."""

    @functools.wraps(record_history)
    def wrapper(enabled: object, *args: Any, **kwargs: Any) -> Any:
        if enabled:
            library().tranche_torch_direct(False)
        return record_history(enabled, *args, **kwargs)

    return wrapper
