"""The stream operator in C++, with the reference's signatures and results."""

import ctypes

import torch
from torch import Tensor

from tapeless.backends import library
from tapeless.backends.library import DTYPE_CODES
from tapeless.errors import BackendError

_ADD, _SUBTRACT = range(2)


class _Call(ctypes.Structure):
    """``StreamCall`` in csrc/kernels.h."""

    _fields_ = (
        ("mode", ctypes.c_int32),
        ("value_type", ctypes.c_int32),
        ("term_type", ctypes.c_int32),
        ("threads", ctypes.c_int32),
        ("size", ctypes.c_int64),
        ("term", ctypes.c_void_p),
        ("value", ctypes.c_void_p),
        ("residual", ctypes.c_void_p),
        ("new_value", ctypes.c_void_p),
        ("new_residual", ctypes.c_void_p),
        ("any_lossy", ctypes.c_uint32),
    )


def add(value: Tensor, residual: Tensor, term: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    new_value, new_residual, call = _run(_ADD, value, residual, term)
    lossy = None
    if call.any_lossy:
        lossy = new_residual.isnan().nonzero().squeeze(1)
        new_residual.index_fill_(0, lossy, 0.0)
    return new_value, new_residual, lossy


def subtract(value: Tensor, residual: Tensor, term: Tensor) -> tuple[Tensor, Tensor]:
    return _run(_SUBTRACT, value, residual, term)[:2]


def _run(mode: int, value: Tensor, residual: Tensor, term: Tensor) -> tuple[Tensor, Tensor, _Call]:
    loaded = library.require()
    new_value, new_residual = torch.empty_like(value), torch.empty_like(residual)
    call = _Call(
        mode,
        DTYPE_CODES[value.dtype.to_real()],
        DTYPE_CODES[term.dtype.to_real()],
        torch.get_num_threads(),
        residual.numel(),
        term.data_ptr(),
        value.data_ptr(),
        residual.data_ptr(),
        new_value.data_ptr(),
        new_residual.data_ptr(),
    )
    if not loaded.functions.tapeless_stream(loaded.level, ctypes.byref(call)):
        raise BackendError(f"No native kernel adds {term.dtype} to a {value.dtype} stream.")
    return new_value, new_residual, call
