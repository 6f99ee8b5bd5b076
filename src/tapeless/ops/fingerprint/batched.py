"""Fingerprints for a device that has no kernel of ours, in few operators and with no waiting.

A step's tensors are joined into a few groups of blocks. Three reductions give each block's weighted
sums, its largest magnitude and the sums of its bits, and a dozen operators then add up all blocks.
Its rows compare with each other, and not with a kernel's. It is stricter than the reference in one
way, and laxer in one:

- All the bits of a block that has a non-finite or huge float go into the hash.
- Only a tensor of zeros and powers of two counts as a mask.
"""

import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tapeless import torch_private
from tapeless.ops.fingerprint import reference
from tapeless.ops.fingerprint.pending import Pending, Rows
from tapeless.ops.fingerprint.reference import BLOCK, BUCKETS, Operand, is_rounded

# A group is a copy, of at most this part of all. Backward's gradients take about as much.
_PARTS = 3
_SMALLEST_GROUP_BYTES = 64 * 1024
# Bits are summed in windows that overlap, at a prime step that no tensor's rows line up with.
_WINDOWS, _WINDOW, _WINDOW_STEP = 66, 33, 31
_GAINS = 509
# With this factor, float16's sums cannot overflow.
_SCALE = 2.0**-7
# A half type's sums are rounded to it, which moves one as an element this many times larger would.
_GRAIN = 4


class _Constants(NamedTuple):
    weights: Tensor
    """For floats, a matrix that takes a block to its buckets. For integers, odd factors."""
    zeros: Tensor


def fingerprints(operands: Sequence[Operand]) -> Pending:
    device = operands[0].tensor.device
    is_cast = torch.amp.is_autocast_available(device.type)
    with torch.no_grad(), torch.autocast(device.type, enabled=False) if is_cast else nullcontext():
        groups = list(_groups(operands))
        reduced = [_reduced([operands[row] for row in group]) for group in groups]
        rows = [row for group in groups for row in group]
        totals = _totals(reduced, rows, [_count_blocks(operands[row]) for row in rows])
    finish = functools.partial(_rows, [each.tensor.dtype for each in operands])
    return Pending(totals, finish, (device,))


def _count_blocks(operand: Operand) -> int:
    return -(-operand.size // BLOCK) or 1


def _groups(operands: Sequence[Operand]) -> Iterator[list[int]]:
    """Each of one dtype, and the floats first."""
    sizes = [_count_blocks(each) * BLOCK * each.tensor.itemsize for each in operands]
    room = max(sum(sizes) // _PARTS, _SMALLEST_GROUP_BYTES)
    dtypes = dict.fromkeys(each.tensor.dtype for each in operands)
    for dtype in sorted(dtypes, key=is_rounded, reverse=True):
        groups: list[list[int]] = []
        rows = (row for row, each in enumerate(operands) if each.tensor.dtype == dtype)
        for row in sorted(rows, key=sizes.__getitem__, reverse=True):
            fitting = (each for each in groups if sum(sizes[r] for r in (*each, row)) <= room)
            if (group := next(fitting, None)) is None:
                groups.append(group := [])
            group.append(row)
        yield from groups


def _reduced(group: list[Operand]) -> tuple[Tensor, ...]:
    """For each block, the sums of its bits; for floats, also its buckets and its largest."""
    first = reference.as_numbers(group[0].tensor)
    weights, zeros = _constants(first.dtype, first.device)
    pieces = []
    for operand in group:
        pieces.append(reference.flattened(operand))
        if gap := _count_blocks(operand) * BLOCK - operand.size:
            pieces.append(zeros[:gap])
    flat = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    blocks = flat.view(-1, BLOCK)
    if not is_rounded(flat.dtype):
        return (_sums_of_bits(blocks * weights),)
    bits = _sums_of_bits(flat.view(reference.INTEGER_OF_SIZE[flat.itemsize]))
    return bits, torch.mm(blocks, weights), torch.linalg.vector_norm(blocks, math.inf, dim=1)


def _sums_of_bits(integers: Tensor) -> Tensor:
    shape = integers.numel() // BLOCK, _WINDOWS, _WINDOW
    # In their own type, which wraps around. A wider one would need a copy.
    sums = integers.as_strided(shape, (BLOCK, _WINDOW_STEP, 1)).sum(1, dtype=integers.dtype)
    if sums.dtype != torch.int64:
        return sums
    return sums.view(torch.int32).view(-1, _WINDOW, 2).sum(2, dtype=torch.int32)


def _totals(reduced: list[tuple[Tensor, ...]], rows: list[int], counts: list[int]) -> list[Tensor]:
    """Two rows for each tensor: one of the blocks that must be exact, and then one of the rest."""
    bits = torch.cat([each[0] for each in reduced])
    within = np.concatenate([np.arange(count) for count in counts])
    picks = reference.mixed(reference.BLOCK_SALT, within) % _GAINS
    on_host = torch.from_numpy(np.stack((np.repeat(rows, counts), picks)).astype(np.int64))
    targets, picks = on_host.to(bits.device, non_blocking=True)
    gains = F.embedding(picks, _gains(bits.device))
    totals = []
    if floats := [each[1:] for each in reduced if len(each) > 1]:
        sums, largest = map(torch.cat, zip(*floats, strict=True))
        count, wide = len(sums), sums.dtype if sums.itemsize > 2 else torch.float32
        largest = largest.to(wide)
        own = targets[:count].add_(largest <= reference.LIMITS[torch.float32], alpha=len(rows))
        zero = _constants(wide, bits.device).zeros
        start = zero.as_strided((2 * len(rows), BUCKETS), (0, 0))
        totals.append(start.index_add(0, own, sums * gains[:count, :BUCKETS]))
        totals.append(start[:, 0].scatter_reduce(0, own, largest, "amax"))
    start = _constants(torch.int32, bits.device).zeros.as_strided((2 * len(rows), _WINDOW), (0, 0))
    return [start.index_add(0, targets, bits * gains.view(torch.int32)), *totals]


def _rows(dtypes: list[torch.dtype], bits: NDArray[np.int32], *floats: NDArray[Any]) -> Rows:
    count = len(dtypes)
    rows = np.zeros((count, reference.BITS + 1))
    for row, dtype, exact, others in zip(rows, dtypes, bits, bits[count:], strict=False):
        row[reference.HASH] = zlib.crc32(exact.tobytes())
        row[reference.BITS] = zlib.crc32(others.tobytes()) + 1
        if is_rounded(dtype):
            # The fraction's bits. Those of a float64 were folded onto its upper half.
            fraction = round(-math.log2(torch.finfo(dtype).eps)) % 32
            row[reference.RECIPROCAL] = (others & (1 << fraction) - 1).any()
    if floats:
        sums, largest = (each[count:].astype(np.float64) for each in floats)
        largest *= [_GRAIN if each.itemsize == 2 else 1 for each in dtypes]
        rows[:, :BUCKETS], rows[:, reference.LARGEST] = sums / _SCALE, largest
        is_mixed = (rows[:, reference.RECIPROCAL] > 0) & (largest > 0)
        rows[:, reference.RECIPROCAL] = np.where(is_mixed, math.inf, 0)
    return rows


@functools.cache
def _constants(dtype: torch.dtype, device: torch.device) -> _Constants:
    hashes = reference.mixed(reference.WEIGHT_SALT, np.arange(BLOCK))
    weights: NDArray[Any] = (hashes | 1).view(np.int32)
    if is_rounded(dtype):
        weights = np.zeros((BLOCK, BUCKETS), np.float32)
        weights[np.arange(BLOCK), np.arange(BLOCK) % BUCKETS] = reference.weight(hashes) * _SCALE
    return _Constants(*(_lasting(each, dtype, device) for each in (weights, np.zeros(BLOCK))))


@functools.cache
def _gains(device: torch.device) -> Tensor:
    """Their bits are odd, and serve as the integers' gains."""
    gains = reference.weight(reference.mixed(reference.BLOCK_SALT, np.arange(_GAINS * _WINDOW)))
    odd = (gains.view(np.int32) | 1).view(np.float32)
    return _lasting(odd.reshape(_GAINS, _WINDOW), torch.float32, device)


def _lasting(values: NDArray[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A real tensor, whatever modes the first step runs under."""
    with (
        torch_private.no_dispatch_modes(),
        torch_private.no_torch_function(),
        torch.inference_mode(False),
    ):
        return torch.from_numpy(values).to(dtype).to(device)
