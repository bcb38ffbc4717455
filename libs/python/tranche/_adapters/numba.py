"""Numba, through its interface for external memory managers."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

from numba import cuda
from numba.cuda.cudadrv import driver

from .. import _controls, _native
from .._errors import OutOfMemoryError

_CUDA_ERROR_OUT_OF_MEMORY = 2


class Manager(cuda.HostOnlyCUDAMemoryManager):
    """Numba names no stream, so each block is allocated and freed for any stream."""

    interface_version = 1

    def initialize(self) -> None:
        """Host and managed memory are left to Numba, which frees them in batches."""
        self.deallocations.memory_capacity = self.get_memory_info().total

    def memalloc(self, size: int) -> Any:
        try:
            address = _native.allocate("alloc_aligned", size, 256, self._device, _native.ANY_STREAM)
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
        return cuda.MemoryInfo(free=free + _controls.device_stats(self._device).idle, total=total)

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
    cuda.set_memory_manager(Manager)
    # Numba goes back to this whenever it is left with no manager.
    driver.config.CUDA_MEMORY_MANAGER = __name__


def off_pool_reason() -> str | None:
    manager = driver._memory_manager
    return None if manager is Manager else f"its memory manager was set to {manager!r}"
