"""RMM, and so cuDF. Its resource for a CUDA pool is given the proxy pool, which stands for us."""

from __future__ import annotations

import rmm
from cuda.bindings.driver import CUmemoryPool

from .. import _native


def has_started() -> bool:
    """A buffer keeps its own resource, and RMM's default one caches nothing."""
    return False


def attach() -> None:
    for device in _native.devices():
        handle = CUmemoryPool(_native.call_for_output("cuda_pool", device))
        rmm.mr.set_per_device_resource(device, rmm.mr.CudaAsyncViewMemoryResource(handle))


def off_pool_reason() -> str | None:
    for device in _native.devices():
        resource = rmm.mr.get_per_device_resource(device)
        # An adaptor passes each call on, but a pool of RMM's keeps what it is given.
        while type(resource).__name__.endswith("Adaptor"):
            resource = resource.get_upstream()
        is_view = isinstance(resource, rmm.mr.CudaAsyncViewMemoryResource)
        if not is_view or resource.pool_handle() != _native.call_for_output("cuda_pool", device):
            return f"its resource for GPU {device} was set to a {type(resource).__name__}"
    return None
