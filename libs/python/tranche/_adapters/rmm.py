"""RMM, and so cuDF. Its resource for a CUDA pool is given a proxy pool, which stands for us."""

from __future__ import annotations

import os
import sys
from typing import Any

import rmm
from cuda.bindings.driver import CUmemoryPool

from .. import _native
from .._errors import Error
from .._notices import notify


def has_started() -> bool:
    """A buffer keeps its own resource, and RMM's default one caches nothing."""
    return False


def attach() -> None:
    # cudf.pandas follows it only if it finds RMM's default resource.
    if mode := os.environ.get("CUDF_PANDAS_RMM_MODE"):
        raise Error(f"CUDF_PANDAS_RMM_MODE is set to {mode}")
    if _native.has_cuda_started():
        _replace_default_resources()
        return
    # Making a resource would start CUDA, and the program may yet fork or choose its cards. RMM asks
    # for the current device before it uses a resource, and that starts CUDA in any case.
    resources: Any = sys.modules[rmm.mr.get_current_device_resource.__module__]
    get_device = resources.getDevice

    def at_first_use() -> Any:
        device = get_device()
        resources.getDevice = get_device
        try:
            _replace_default_resources()
        except Exception as error:  # noqa: BLE001
            notify(f"rmm keeps its own allocator: {error}")
        return device

    resources.getDevice = at_first_use


def off_pool_reason() -> str | None:
    if _native.devices():
        # This counts as RMM's first use, if it has had none.
        rmm.mr.get_current_device_resource()
    for device in _native.devices():
        resource = rmm.mr.get_per_device_resource(device)
        # An adaptor passes each call on, but a pool of RMM's keeps what it is given.
        while type(resource).__name__.endswith("Adaptor"):
            resource = resource.get_upstream()
        is_view = isinstance(resource, rmm.mr.CudaAsyncViewMemoryResource)
        if not is_view or resource.pool_handle() != _proxy_pool(device):
            return f"its resource for GPU {device} was set to a {type(resource).__name__}"
    return None


def _replace_default_resources() -> None:
    for device in _native.devices():
        if type(rmm.mr.get_per_device_resource(device)) is rmm.mr.CudaMemoryResource:
            handle = CUmemoryPool(_proxy_pool(device))
            rmm.mr.set_per_device_resource(device, rmm.mr.CudaAsyncViewMemoryResource(handle))


def _proxy_pool(device: int) -> int:
    return _native.call_for_output("python_cuda_pool", device, _native.HOLDERS.index("rmm"))
