"""The stream operator in Triton, with the reference's signatures and results.

Only ``add`` waits for the device; ``add_pooled`` does not.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapeless.ops.stream import triton_kernels
from tapeless.ops.stream.pool import Pool
from tapeless.ops.stream.state import Stream
from tapeless.ops.triton_tools import as_reals, blocks_of, launch

_BLOCK, _WARPS = 1024, 4


def add(value: Tensor, residual: Tensor, term: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    capacity = 0
    while True:
        pool = Pool(residual, capacity, 1)
        new_value, new_residual = add_pooled(value, residual, term, pool)
        found, capacity, _ = pool.harvest()
        if found is not None:
            lossy = None if found[0] is None else found[0].indices.sort().values
            return new_value, new_residual, lossy


def add_pooled(value: Tensor, residual: Tensor, term: Tensor, pool: Pool) -> tuple[Tensor, Tensor]:
    results = torch.empty_like(value), torch.empty_like(residual)
    slot = pool.next_slot(Stream(value, residual))
    arrays = (value, residual, term, *results, pool.entries, pool.tallies)
    _run(triton_kernels.add, arrays, residual.numel(), pool.capacity, slot)
    return results


def subtract(value: Tensor, residual: Tensor, term: Tensor) -> tuple[Tensor, Tensor]:
    results = torch.empty_like(value), torch.empty_like(residual)
    _run(triton_kernels.subtract, (value, residual, term, *results), residual.numel())
    return results


def _run(kernel: object, arrays: Sequence[Tensor], size: int, *numbers: int) -> None:
    reals, programs = map(as_reals, arrays), blocks_of(size, _BLOCK)
    launch(kernel, programs, *reals, size, *numbers, warps=_WARPS, fused=False, BLOCK=_BLOCK)
