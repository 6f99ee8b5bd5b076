"""The process's resident memory, which the C allocator can hold far above the live tensors."""

import ctypes
import functools
import os
import sys

import psutil

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def resident_bytes() -> int:
    return _process(os.getpid()).memory_info().rss


def release_free_pages() -> None:
    """Return the heap's unused pages to the system. Does nothing without glibc."""
    if (libc := _glibc()) is not None:
        libc.malloc_trim(0)


def keep_free_pages() -> None:
    """For the rest of the process, reuse freed memory rather than fault in fresh pages."""
    if (libc := _glibc()) is not None:
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # The most that glibc accepts.


@functools.lru_cache(maxsize=1)
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    return libc if hasattr(libc, "malloc_trim") else None
