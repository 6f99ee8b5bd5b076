"""The stream operator in C++, with the reference's signatures. Tensors must be flat and dense."""

import ctypes

import torch
from torch import Tensor

from tapeless.backends import library
from tapeless.errors import BackendError

_ADD, _SUBTRACT, _DIGEST = range(3)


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
        ("digest", ctypes.c_uint32),
        ("any_lossy", ctypes.c_uint32),
    )


def add(value: Tensor, residual: Tensor, term: Tensor) -> tuple[Tensor, Tensor, Tensor | None, int]:
    new_value, new_residual = torch.empty_like(value), torch.empty_like(residual)
    call = _run(_ADD, value.dtype, term, value, residual, new_value, new_residual)
    lossy = None
    if call.any_lossy:
        lossy = new_residual.isnan().nonzero().squeeze(1)
        new_residual.index_fill_(0, lossy, 0.0)
    return new_value, new_residual, lossy, call.digest


def subtract(value: Tensor, residual: Tensor, term: Tensor) -> tuple[Tensor, Tensor, int]:
    old_value, old_residual = torch.empty_like(value), torch.empty_like(residual)
    call = _run(_SUBTRACT, value.dtype, term, value, residual, old_value, old_residual)
    return old_value, old_residual, call.digest


def digest(term: Tensor) -> int:
    return int(_run(_DIGEST, term.dtype, term).digest)


def _run(mode: int, value_dtype: torch.dtype, term: Tensor, *arrays: Tensor) -> _Call:
    loaded = library.load()
    if isinstance(loaded, library.Unavailable):
        raise BackendError(loaded.reason)
    call = _Call(
        mode,
        library.DTYPE_CODES[value_dtype],
        library.DTYPE_CODES[term.dtype],
        torch.get_num_threads(),
        term.numel(),
        term.data_ptr(),
        *[array.data_ptr() for array in arrays],
    )
    if not loaded.functions.tapeless_stream(loaded.level, ctypes.byref(call)):
        raise BackendError(f"No native kernel adds {term.dtype} to a {value_dtype} stream.")
    return call
