"""Keeping torch's profiler from writing to stderr."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tapeless import torch_private

_KINETO_LEVEL = "KINETO_LOG_LEVEL"
_KINETO_SILENT = "6"
_ERRORS_ONLY = 2


@contextmanager
def silenced() -> Iterator[None]:
    """Kineto logs each start and stop; torch warns of freeing a block older than the profiler."""
    level = _torch_log_level()
    earlier, is_chosen = level.value, _KINETO_LEVEL in os.environ
    level.value = max(earlier, _ERRORS_ONLY)
    os.environ.setdefault(_KINETO_LEVEL, _KINETO_SILENT)
    try:
        yield
    finally:
        level.value = earlier
        if not is_chosen:
            os.environ.pop(_KINETO_LEVEL, None)


def _torch_log_level() -> ctypes.c_int:
    """Python has no setter for it, and filtering stderr would hold back the step's own output."""
    try:
        return ctypes.c_int.in_dll(
            ctypes.CDLL(torch_private.extension_file), "FLAGS_caffe2_log_level"
        )
    except (OSError, ValueError):
        return ctypes.c_int()
