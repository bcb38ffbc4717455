"""The shared allocator: one heap of GPU memory for every framework in a process.

Call `install()` before the first use of a GPU. Importing this package loads nothing.
"""

from ._buffer import Buffer, empty
from ._controls import (
    DeviceStats,
    defragment,
    reset_peaks,
    set_backend,
    set_headroom,
    set_limit,
    set_stack_reserve,
    shrink,
)
from ._errors import Error, NoDriverError, OutOfMemoryError, TooLateError
from ._holders import Block, Watch, largest_blocks, watch
from ._install import FRAMEWORKS, Stats, install, stats

__all__ = [
    "FRAMEWORKS",
    "Block",
    "Buffer",
    "DeviceStats",
    "Error",
    "NoDriverError",
    "OutOfMemoryError",
    "Stats",
    "TooLateError",
    "Watch",
    "defragment",
    "empty",
    "install",
    "largest_blocks",
    "reset_peaks",
    "set_backend",
    "set_headroom",
    "set_limit",
    "set_stack_reserve",
    "shrink",
    "stats",
    "watch",
]
