"""What glibc does with freed memory."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_VARIABLES = {"MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_"}


def _tune(settings: dict[int, int]) -> None:
    """Does nothing with another C library, or when the user has tuned glibc through its own variables."""
    if platform.libc_ver()[0] == "glibc" and _VARIABLES.isdisjoint(os.environ):
        for name, value in settings.items():
            ctypes.CDLL(None).mallopt(name, value)


def keep_freed_memory() -> None:
    """Stop glibc from mapping and unmapping each large tensor, which costs a page fault per 4 kB on each use."""
    _tune({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1})


def unmap_freed_memory() -> None:
    """The opposite. Gathering weights for every token would fragment the heap, to several times the model."""
    _tune({_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**20})


def release_freed_memory() -> None:
    """Hand it back, before work that could not reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
