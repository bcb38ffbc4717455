"""Numba, through its interface for external memory managers."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

from numba import cuda
from numba.cuda.cudadrv import driver

from .. import _controls, _native
from .._errors import Error, OutOfMemoryError

_CUDA_ERROR_OUT_OF_MEMORY = 2
_HOLDER = _native.HOLDERS.index("numba")


class Manager(cuda.HostOnlyCUDAMemoryManager):
    """Numba names no stream, so each block is allocated and freed for any stream."""

    interface_version = 1

    def initialize(self) -> None:
        """Host and managed memory are left to Numba, which frees them in batches."""
        self.deallocations.memory_capacity = self.get_memory_info().total

    def memalloc(self, size: int) -> Any:
        try:
            stream = _native.ANY_STREAM
            address = _native.allocate("python_alloc", size, 0, self._device, stream, _HOLDER)
        except OutOfMemoryError as error:
            raise driver.CudaAPIError(_CUDA_ERROR_OUT_OF_MEMORY, str(error)) from None
        allocations = self.allocations
        free = _native.library().tranche_free

        def finalizer() -> None:
            allocations.pop(address, None)
            free(address, _native.ANY_STREAM)

        context = weakref.proxy(self.context)
        pointer = ctypes.c_void_p(address)
        memory = driver.AutoFreePointer(context, pointer, size, finalizer=finalizer)
        allocations[address] = memory
        return memory.own()

    def get_memory_info(self) -> Any:
        free, total = driver.driver.cuMemGetInfo()
        held, live = (_controls.figure(name, self._device) for name in ("held", "live"))
        return cuda.MemoryInfo(free=free + max(held - live, 0), total=total)

    def get_ipc_handle(self, memory: Any) -> Any:
        """The driver knows where a page starts, but not where a block does."""
        address = memory.device_pointer_value
        owner = memory.owner
        start = getattr(owner, "device_pointer_value", None)
        if start not in self.allocations:
            return driver.GetIpcHandleMixin.get_ipc_handle(self, memory)
        handle = driver.driver.cuIpcGetMemHandle(owner.handle)
        source = self.context.device.get_device_identity()
        return cuda.IpcHandle(memory, handle, memory.size, source, offset=address - start)

    @property
    def _device(self) -> int:
        # A context that another library made has the driver's number in place of a device.
        return int(getattr(self.context.device, "id", self.context.device))


_numba_memory_manager = Manager


def has_started() -> bool:
    return driver._memory_manager not in (None, Manager) and _native.has_cuda_started()


def attach() -> None:
    if (chosen := driver.config.CUDA_MEMORY_MANAGER) not in ("default", __name__):
        raise Error(f"NUMBA_CUDA_MEMORY_MANAGER is set to {chosen}")
    cuda.set_memory_manager(Manager)
    # Numba goes back to this whenever it is left with no manager.
    driver.config.CUDA_MEMORY_MANAGER = __name__


def off_pool_reason() -> str | None:
    manager = driver._memory_manager
    return None if manager is Manager else f"its memory manager was set to {manager!r}"
