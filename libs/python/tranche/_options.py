"""What `install` was told, for the adapters that are attached later."""

from __future__ import annotations

torch_cache: bool | None = None
"""Whether PyTorch keeps its own cache. None leaves that to TRANCHE_TORCH_CACHE."""
