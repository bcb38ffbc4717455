"""Adds the tensors that bypass PyTorch's cache to its memory snapshots.

SGLang, for one, finds a model's weights in a snapshot before it gives them to a network card.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from .. import _native
from .._holders import Block, largest_blocks

_DEFAULT_POOL = (0, 0)
_LARGEST_SMALL_BLOCK = 1 << 20


def complete_snapshots() -> None:
    take_snapshot = torch._C._cuda_memorySnapshot

    @functools.wraps(take_snapshot)
    def wrapper(selection: Any = None) -> Any:
        snapshot = take_snapshot(selection)
        is_of_all_pools = selection is None or tuple(selection[:2]) == _DEFAULT_POOL
        if is_of_all_pools and _native.has_cuda_started():
            segments = snapshot["segments"]
            of_cache = {segment["address"] for segment in segments}
            segments += (
                _as_segment(block)
                for block in largest_blocks(sys.maxsize)
                if block.framework == "torch" and block.address not in of_cache
            )
            segments.sort(key=lambda segment: (segment["device"], segment["address"]))
        return snapshot

    torch._C._cuda_memorySnapshot = wrapper


def _as_segment(block: Block) -> dict[str, Any]:
    """A segment that one tensor fills."""
    sizes = ("total_size", "allocated_size", "active_size", "requested_size")
    tensor = {"address": block.address, "size": block.size, "requested_size": block.size}
    return {
        **dict.fromkeys(sizes, block.size),
        "device": block.device,
        "address": block.address,
        "stream": 0,
        "segment_type": "small" if block.size <= _LARGEST_SMALL_BLOCK else "large",
        "segment_pool_id": _DEFAULT_POOL,
        "is_expandable": False,
        "frames": [],
        "blocks": [{**tensor, "state": "active_allocated", "frames": []}],
    }
