"""TensorFlow."""

from __future__ import annotations

import os
import sys
from typing import Any

from tensorflow.python.eager import context

from .._errors import Error
from .._notices import notify
from ._wrapping import call_before
from ._xla import Xla

_XLA = Xla("tensorflow", "TF_GPU_ALLOCATOR", "cuda_malloc_async")
_LOGICAL_DEVICES = "the program gives its logical devices a memory_limit"
_reasons_to_leave: list[str] = []


def has_started() -> bool:
    return _is_initialized() and context.context_safe().num_gpus() > 0


def attach() -> None:
    for devices in getattr(context.context_safe(), "_virtual_device_map", {}).values():
        if _has_memory_limit(devices):
            raise Error(_LOGICAL_DEVICES)
    _XLA.attach()
    call_before(getattr(context, "Context", None), "set_logical_device_configuration", _on_devices)
    session = sys.modules.get("tensorflow.python.client.session")
    call_before(getattr(session, "BaseSession", None), "__init__", _on_session)


def off_pool_reason() -> str | None:
    reason = _XLA.off_pool_reason(has_started, _is_initialized)
    return reason and next(iter(_reasons_to_leave), reason)


def _has_memory_limit(devices: Any) -> bool:
    return any(getattr(device, "memory_limit", None) is not None for device in devices or ())


def _on_devices(_context: object, dev: object = None, virtual_devices: Any = None) -> None:
    if _has_memory_limit(virtual_devices):
        _leave(_LOGICAL_DEVICES)


def _on_session(_self: object, target: str = "", graph: object = None, config: Any = None) -> None:
    options = getattr(config, "gpu_options", None)
    if options and (
        options.per_process_gpu_memory_fraction or options.experimental.virtual_devices
    ):
        _leave("the program limits its session's memory")


def _leave(reason: str) -> None:
    """Only TensorFlow's own allocator follows its limits. It is chosen when the first GPU starts."""
    if os.environ.get(_XLA.variable) == _XLA.allocator and not _XLA.has_asked():
        del os.environ[_XLA.variable]
        _reasons_to_leave.append(reason)
        notify(f"tensorflow keeps its own allocator: {reason}")


def _is_initialized() -> bool:
    current = context.context_safe()
    return current is not None and bool(current._initialized)
