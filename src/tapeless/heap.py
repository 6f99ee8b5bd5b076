"""The process's resident memory, which the C allocator can hold far above the live tensors."""

import ctypes
import functools
import sys
from collections.abc import Callable

import psutil


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def release_free_pages() -> None:
    """Return the heap's unused pages to the system. Does nothing without glibc."""
    if (trim := _malloc_trim()) is not None:
        trim(0)


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    if sys.platform != "linux":
        return None
    return getattr(ctypes.CDLL(None), "malloc_trim", None)
