"""Whether a case's largest tensors get fresh pages, whose faults can outweigh the arithmetic."""

import gc

import torch
from torch import Tensor

from tapeless import heap

FRESH, REUSED = "fresh", "reused"

_ballast: list[Tensor] = []


def use(kind: str) -> None:
    """Until the next call. Without glibc, the system's allocator does as it likes."""
    _ballast.clear()
    gc.collect()
    heap.map_large_blocks(afresh=kind == FRESH)
    if kind == FRESH:
        # Gaps that earlier work left in the heap would serve some contenders. These fill them.
        for _ in range(2 * heap.resident_bytes() // heap.LARGEST_REUSED_BLOCK):
            _ballast.append(torch.empty(heap.LARGEST_REUSED_BLOCK, dtype=torch.uint8))
