"""PyTorch. The library changes its native allocator in place."""

from __future__ import annotations

import os
import re

import torch

from .. import _options
from .._errors import Error
from .._native import library
from ._torch_snapshot import complete_snapshots
from ._wrapping import call_before

_SWITCH = {"": False, "0": False, "off": False, "false": False, "1": True, "on": True, "true": True}
_SETTINGS_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
# These keep the cache from fragmenting or hoarding, and the heap does neither.
_MET_BY_HEAP = {
    "backend",
    "expandable_segments",
    "garbage_collection_threshold",
    "max_non_split_rounding_mb",
    "max_split_size_mb",
}


def has_started() -> bool:
    return bool(torch.cuda.is_initialized())


def attach() -> None:
    if torch.version.cuda is None:
        return
    if reason := off_pool_reason():
        raise Error(reason)
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0"):
        raise Error("PYTORCH_NO_CUDA_MEMORY_CACHING is set")
    keep_cache = _keeps_cache() or _has_setting_for_cache()
    library().tranche_torch_install()
    library().tranche_torch_direct(not keep_cache)
    for name in ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"):
        call_before(torch._C, name, _on_record_history)
    call_before(torch._C, "_cuda_cudaCachingAllocator_enable", _on_enable_cache)
    complete_snapshots()


def off_pool_reason() -> str | None:
    if torch.version.cuda is None:
        return "this build has no CUDA"
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return f"its allocator backend is {backend}, and Tranche needs the native one"
    return None


def _keeps_cache() -> bool:
    if _options.torch_cache is not None:
        return _options.torch_cache
    text = os.environ.get("TRANCHE_TORCH_CACHE", "")
    keep_cache = _SWITCH.get(text.strip().lower())
    if keep_cache is None:
        raise Error(f"TRANCHE_TORCH_CACHE: {text!r} is neither on nor off")
    return keep_cache


def _has_setting_for_cache() -> bool:
    """Whether the environment sets something that only PyTorch's cache could follow."""
    text = ",".join(os.environ.get(name, "") for name in _SETTINGS_VARIABLES)
    # A value may be a list in brackets, with colons and commas of its own.
    keys = re.findall(r"(\w+)\s*:", re.sub(r"\[.*?\]", "", text))
    return any(key not in _MET_BY_HEAP and not key.startswith("pinned_") for key in keys)


def _on_record_history(enabled: object = None, *_: object, **__: object) -> None:
    """Only tensors in PyTorch's own cache have a history."""
    if enabled:
        library().tranche_torch_direct(False)


def _on_enable_cache(enabled: object) -> None:
    if not enabled:
        library().tranche_torch_direct(False)
