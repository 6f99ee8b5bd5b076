"""The stream operator in Triton, with the reference's signatures and results.

Digests stay on the device, and only ``add`` waits for it; ``add_pooled`` does not.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapeless.ops.stream import triton_kernels
from tapeless.ops.stream.pool import Pool
from tapeless.ops.stream.state import Stream
from tapeless.ops.triton_tools import as_reals, blocks_of, launch

_BLOCK, _WARPS = 1024, 4
# A kernel is compiled for each list of dtypes, and short lists recur.
_TENSORS_PER_LAUNCH = 8


def add(
    value: Tensor, residual: Tensor, term: Tensor
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    capacity = 0
    while True:
        pool = Pool(residual, capacity, 1)
        new_value, new_residual, digest = add_pooled(value, residual, term, pool)
        found, capacity, _ = pool.harvest()
        if found is not None:
            lossy = None if found[0] is None else found[0].indices.sort().values
            return new_value, new_residual, lossy, digest


def add_pooled(
    value: Tensor, residual: Tensor, term: Tensor, pool: Pool
) -> tuple[Tensor, Tensor, Tensor]:
    results = torch.empty_like(value), torch.empty_like(residual), _new_digest(residual)
    slot = pool.next_slot(Stream(value, residual))
    arrays = (value, residual, term, *results, pool.entries, pool.tallies)
    _run(triton_kernels.add, arrays, residual.numel(), pool.capacity, slot)
    return results


def subtract(value: Tensor, residual: Tensor, term: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    results = torch.empty_like(value), torch.empty_like(residual), _new_digest(residual)
    _run(triton_kernels.subtract, (value, residual, term, *results), residual.numel())
    return results


def digest_samples(tensors: Sequence[Tensor]) -> Tensor:
    digest = _new_digest(tensors[0])
    for first in range(0, len(tensors), _TENSORS_PER_LAUNCH):
        some = tuple(tensors[first : first + _TENSORS_PER_LAUNCH])
        sizes = tuple(triton_kernels.unspecialised(each.numel()) for each in some)
        launch(triton_kernels.digest_samples, 1, digest, some, sizes, warps=1, fused=False)
    return digest


def digest_whole(tensor: Tensor) -> Tensor:
    digest = _new_digest(tensor)
    _run(triton_kernels.digest_whole, (digest, tensor), tensor.numel())
    return digest


def _new_digest(like: Tensor) -> Tensor:
    return like.new_zeros((), dtype=torch.int32)


def _run(kernel: object, arrays: Sequence[Tensor], size: int, *numbers: int) -> None:
    reals, programs = map(as_reals, arrays), blocks_of(size, _BLOCK)
    launch(kernel, programs, *reals, size, *numbers, warps=_WARPS, fused=False, BLOCK=_BLOCK)
