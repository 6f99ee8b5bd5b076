"""A tensor's fingerprint in plain torch.

Floats are multiplied by fixed pseudo-random weights and summed in ``BUCKETS`` buckets. That is
linear, so two fingerprints differ by the fingerprint of the tensors' difference, whose size is
about the size of that difference. Each block of elements has a gain, a stretch of the weights and
a rotation of the buckets of its own, so that no pattern in the elements lines up with them.

Whatever rounding cannot excuse goes into a hash instead, with its position: integers, and floats
that are not finite or are so large that they would drown the rest, as a mask's lowest float is.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tapeless import dry_run

BUCKETS, BLOCK = 32, 2048
OFFSETS, OFFSET_STEP = 128, 16
WEIGHT_SALT, BLOCK_SALT = 0x01234567, 0x07654321
LIMITS = {torch.float32: 2.0**100, torch.float64: 2.0**900}

# A row has the sums and then these. The second is of the smallest magnitude that is not zero.
LARGEST, RECIPROCAL, HASH = range(BUCKETS, BUCKETS + 3)
WIDTH = BUCKETS + 3

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
# A tensor is read in this many pieces, whose temporaries stay below its own size.
_PIECES = 16
_FEWEST_BLOCKS = 4


class Operand(NamedTuple):
    """``size`` elements of a tensor's memory, in runs of ``run`` that start ``step`` apart."""

    tensor: Tensor
    size: int
    run: int
    step: int


def is_rounded(dtype: torch.dtype) -> bool:
    """Whether it is summed. Any other type's bits are hashed."""
    return dtype in _FLOATS


def as_numbers(tensor: Tensor) -> Tensor:
    return tensor if is_rounded(tensor.dtype) else tensor.view(_INTEGER_OF_SIZE[tensor.itemsize])


def fingerprints(operands: Sequence[Operand]) -> NDArray[np.float64]:
    table = np.zeros((len(operands), WIDTH))
    for row, (tensor, size, run, step) in zip(table, operands, strict=True):
        flat = as_numbers(tensor.detach()).as_strided((size // run, run), (step, 1)).reshape(-1)
        length = BLOCK * max(size // (BLOCK * _PIECES), _FEWEST_BLOCKS)
        for first in range(0, size, length):
            _add(row, flat[first : first + length], first)
    return table


def _add(row: NDArray[np.float64], piece: Tensor, first: int) -> None:
    if not piece.is_floating_point():
        row[HASH] += _hash(_on_host(piece), first + np.arange(len(piece)))
        return
    piece = piece.to(torch.promote_types(piece.dtype, torch.float32))
    if dry_run.ever(~(piece.abs() <= LIMITS[piece.dtype])):
        places = (~(piece.abs() <= LIMITS[piece.dtype])).nonzero()[:, 0]
        values = _on_host(piece[places])
        bits = np.where(np.isnan(values), -1, values.view(f"i{values.itemsize}"))
        row[HASH] += _hash(bits, first + _on_host(places))
        piece = piece.index_fill(0, places, 0)
    smallest = piece.abs().masked_fill_(piece == 0, torch.inf).min()
    largest, smallest = _on_host(torch.stack((piece.abs().max(), smallest))).tolist()
    row[LARGEST] = max(row[LARGEST], largest)
    row[RECIPROCAL] = max(row[RECIPROCAL], 1 / smallest if smallest else 0)

    blocks = F.pad(piece, (0, -len(piece) % BLOCK)).view(-1, BLOCK)
    hashes = _mixed(BLOCK_SALT, first // BLOCK + np.arange(len(blocks)))
    stretches = np.lib.stride_tricks.sliding_window_view(_WEIGHTS, BLOCK)
    weights = torch.from_numpy(stretches[(hashes >> 17) % OFFSETS * OFFSET_STEP])
    sums = _on_host((blocks * weights.to(piece.device)).view(len(blocks), -1, BUCKETS).sum(1))
    buckets = (np.arange(BUCKETS) + (hashes >> 24)[:, None]) % BUCKETS
    np.add.at(row, buckets, sums.astype(np.float64) * _weight(hashes)[:, None])


def _on_host(tensor: Tensor) -> NDArray[Any]:
    return np.zeros(tensor.shape) if dry_run.state.is_active else tensor.numpy(force=True)


def _hash(values: NDArray[Any], positions: NDArray[Any]) -> int:
    bits = values.astype(np.int64)
    words = bits.astype(np.uint32) ^ _mixed((bits >> 32).astype(np.uint32), np.zeros(1))
    return int(_mixed(words, positions).sum(dtype=np.uint32))


def _mixed(words: NDArray[np.uint32] | int, positions: NDArray[Any]) -> NDArray[np.uint32]:
    mixed = positions.astype(np.uint32) * np.uint32(0x61C88647) + np.uint32(words)
    for multiplier in (0x2C1B3C6D, 0x297A2D39):
        mixed = (mixed ^ (mixed >> 16)) * np.uint32(multiplier)
    return np.asarray(mixed ^ (mixed >> 16), np.uint32)


def _weight(hashes: NDArray[np.uint32]) -> NDArray[np.float32]:
    magnitudes = 0.75 + (hashes & 0xFFFF) / 2**17
    return np.where(hashes & 0x10000, -magnitudes, magnitudes).astype(np.float32)


_WEIGHTS = _weight(_mixed(WEIGHT_SALT, np.arange(BLOCK + OFFSETS * OFFSET_STEP)))
