"""Time-dependent parameters in C++, with the reference's signatures."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from tapeless.backends import library
from tapeless.ops.memory import address_to_fill, resolved
from tapeless.ops.tdp import reference
from tapeless.ops.tdp.blend import Blend

# `TdpCall` in csrc/kernels.h.
_CALL = struct.Struct("11q11P")
# Less work than this does not repay waking a thread.
_ELEMENTS_PER_THREAD = 2**14
_COLUMNS_PER_THREAD = 32


def forward(blend: Blend, times: Tensor, out: Tensor) -> None:
    if out.numel():
        address_to_fill(out)
        _run(blend, times, out, _threads(out))


def backward(
    blend: Blend,
    times: Tensor,
    gradient: Tensor,
    targets: Sequence[Tensor | None],
    time_sums: Tensor | None,
    accumulate: bool = False,
    refill: bool = False,
) -> None:
    if not gradient.numel():
        return reference.backward(blend, times, gradient, targets, time_sums, accumulate, refill)
    gradient, threads = resolved(gradient), _threads(gradient)
    if gradient.stride(1) != 1:
        # The gradient of a sum repeats one row, which is all that needs copying.
        distinct = gradient if gradient.stride(0) else gradient[:1]
        gradient = distinct.contiguous().expand(gradient.shape)
    by_thread = None if time_sums is None else time_sums.new_zeros(threads, len(times))
    _run(blend, times, gradient, threads, (*targets, by_thread), accumulate, refill)
    if time_sums is not None and by_thread is not None:
        time_sums += by_thread.sum(0)


def _threads(rows: Tensor) -> int:
    useful = min(rows.numel() // _ELEMENTS_PER_THREAD, rows.shape[1] // _COLUMNS_PER_THREAD)
    return max(1, min(torch.get_num_threads(), useful))


def _run(
    blend: Blend,
    times: Tensor,
    rows: Tensor,
    threads: int,
    results: Sequence[Tensor | None] = (),
    accumulate: bool = False,
    refill: bool = False,
) -> None:
    """With ``results``, the parameters' gradients and the threads' time sums, this is backward."""
    inputs = [resolved(each).contiguous() for each in (*blend.tensors, times)]
    count, size = len(times), len(inputs[0])
    if rows.shape != (count, size):
        raise ValueError(f"Expected {count} rows of {size}, but got {tuple(rows.shape)}.")
    result_type = next((each for each in results[:4] if each is not None), inputs[0]).dtype
    call = _CALL.pack(
        bool(results),
        *(library.DTYPE_CODES[each] for each in (inputs[0].dtype, rows.dtype, result_type)),
        *(size, count, rows.stride(0), blend.slope_offset, accumulate, refill, threads),
        *(each.data_ptr() for each in (*inputs, rows)),
        *(0 if each is None else address_to_fill(each) for each in results or (None,) * 5),
    )
    loaded = library.require()
    loaded.functions.tapeless_tdp(loaded.level, call)
