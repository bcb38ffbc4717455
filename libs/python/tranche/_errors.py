"""The package's exceptions. A wrong argument is a ValueError or a TypeError."""


class Error(RuntimeError):
    """Something that Tranche or the driver could not do."""


class NoDriverError(Error):
    """There is no NVIDIA driver, or no GPU."""


class OutOfMemoryError(Error, MemoryError):
    """There is no room for a block. Frameworks raise their own exceptions instead."""


class TooLateError(Error):
    """A framework has started with an allocator of its own."""
