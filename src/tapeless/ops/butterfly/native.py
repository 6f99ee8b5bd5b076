"""The butterfly multiply in C++, with the reference's signatures."""

import ctypes
import struct

import torch
from torch import Tensor

from tapeless.backends import library
from tapeless.ops.butterfly import reference
from tapeless.ops.butterfly.layout import COMPUTE_TYPES, Layout
from tapeless.ops.memory import address_to_fill, resolved

# From this size on, a result is written past the cache, which it would not have stayed in.
_STREAMED_BYTES = 4 * 2**20

_TYPE_CODES = {dtype: library.DTYPE_CODES[dtype.to_real()] for dtype in COMPUTE_TYPES}

# `ButterflyCall` and its three `ButterflyRows`, in csrc/kernels.h.
_CALL = struct.Struct("12q" + 3 * "7q")
_Rows = tuple[int, int, int, int, int, int, bool]
_NO_ROWS: _Rows = (0, 0, 0, 0, 0, 0, False)


def forward(twiddle: Tensor, x: Tensor, layout: Layout, out: Tensor) -> None:
    """``out`` is contiguous, and either ``x`` itself or apart from both arguments."""
    if layout.is_trivial:
        return reference.forward(twiddle, x, layout, out)
    x, input_rows = _read_input(x, layout)
    output_rows = _result_rows(out, layout.output_features, layout.size, layout.size)
    _run(layout, _computable(twiddle), None, input_rows, output_rows, None)


def backward(
    twiddle: Tensor, x: Tensor, gradient: Tensor, layout: Layout, wanted: tuple[bool, bool]
) -> tuple[Tensor | None, Tensor | None]:
    if layout.is_trivial:
        return reference.backward(twiddle, x, gradient, layout, wanted)
    computable = _computable(twiddle)
    _readable_x, input_rows = _read_input(x, layout)
    gradient, output_rows = _read_output(gradient, layout)
    twiddle_gradient = torch.empty_like(computable) if wanted[0] else None
    input_gradient, result_rows = None, _NO_ROWS
    if wanted[1]:
        # A sum over stacks is kept in full precision until it is complete.
        dtype = x.dtype if layout.input_stacks == layout.stacks else computable.dtype
        input_gradient = torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
        width = layout.input_width
        stack_step = 0 if layout.input_stacks == 1 else width
        result_rows = _result_rows(input_gradient, layout.input_stacks * width, stack_step, width)
    _run(layout, computable, twiddle_gradient, input_rows, output_rows, result_rows)
    return _as(twiddle_gradient, twiddle.dtype), _as(input_gradient, x.dtype)


def _as(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _computable(twiddle: Tensor) -> Tensor:
    twiddle, dtype = resolved(twiddle).contiguous(), COMPUTE_TYPES[twiddle.dtype]
    return twiddle if twiddle.dtype == dtype else twiddle.to(dtype)


def _read_input(x: Tensor, layout: Layout) -> tuple[Tensor, _Rows]:
    """The rows point into the tensor returned, which must outlive them."""
    width = layout.input_width
    x, row_step, stack_step = _readable(x, (layout.rows, layout.input_stacks, width))
    if layout.input_stacks == 1:
        stack_step = 0
    extent = (layout.stacks - 1) * stack_step + width
    return x, (x.data_ptr(), _TYPE_CODES[x.dtype], row_step, stack_step, width, extent, False)


def _read_output(y: Tensor, layout: Layout) -> tuple[Tensor, _Rows]:
    size, features = layout.size, layout.output_features
    y, row_step, _ = _readable(y, (layout.rows, 1, features))
    return y, (y.data_ptr(), _TYPE_CODES[y.dtype], row_step, size, size, features, False)


def _readable(tensor: Tensor, shape: tuple[int, int, int]) -> tuple[Tensor, int, int]:
    """``tensor`` with its last axis dense when seen as ``shape``, and the other axes' steps."""
    tensor = resolved(tensor)
    if tensor.is_contiguous():
        return tensor, shape[1] * shape[2], shape[2]
    tensor = tensor.reshape(shape)
    if tensor.stride(2) != 1:
        # The gradient of a sum repeats one row, which is all that needs copying.
        tensor = (tensor if tensor.stride(0) else tensor[:1]).contiguous().expand(shape)
    return tensor, tensor.stride(0), tensor.stride(1)


def _result_rows(result: Tensor, features: int, stack_step: int, width: int) -> _Rows:
    code, streamed = _TYPE_CODES[result.dtype], result.nbytes >= _STREAMED_BYTES
    return address_to_fill(result), code, features, stack_step, width, features, streamed


def _run(
    layout: Layout,
    twiddle: Tensor,
    twiddle_gradient: Tensor | None,
    x: _Rows,
    output: _Rows,
    input_gradient: _Rows | None,
) -> None:
    """Runs backward if given ``input_gradient``."""
    call = _CALL.pack(
        _TYPE_CODES[twiddle.dtype],
        twiddle.dtype.is_complex,
        layout.tied,
        layout.increasing,
        input_gradient is not None,
        layout.stacks,
        layout.blocks,
        layout.stages,
        layout.rows,
        torch.get_num_threads(),
        twiddle.data_ptr(),
        0 if twiddle_gradient is None else twiddle_gradient.data_ptr(),
        *x,
        *output,
        *(input_gradient or _NO_ROWS),
    )
    loaded = library.require()
    size = loaded.functions.tapeless_butterfly_scratch_bytes(loaded.level, call)
    scratch = torch.empty(size, dtype=torch.uint8, device=twiddle.device)
    address = ctypes.c_void_p(address_to_fill(scratch))
    loaded.functions.tapeless_butterfly(loaded.level, call, address)
