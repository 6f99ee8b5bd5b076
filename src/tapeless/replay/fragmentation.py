"""Keeping the process's memory as flat as its tensors'.

Autograd's small, lasting nodes land between the large activations that each step frees. glibc
then often cannot reuse those gaps, and the heap grows with depth although the tensors do not.
"""

from torch import Tensor

from tapeless import heap
from tapeless.ops.stream import has_values

_CHECK_EVERY_STEPS = 12
_ALLOWANCE_BYTES = 24 * 2**20
_ALLOWANCE_IN_HALVES = 16


class HeapWatch:
    """Trims the heap, but only once it has grown: touching the trimmed pages again is slow."""

    def __init__(self, half: Tensor) -> None:
        self._active = half.device.type == "cpu" and has_values(half)
        half_bytes = half.nbytes if self._active else 0
        self._allowance = max(_ALLOWANCE_BYTES, _ALLOWANCE_IN_HALVES * half_bytes)
        self._steps = 0
        self._level: int | None = None

    def after_step(self) -> None:
        self._steps += 1
        if not self._active or self._steps % _CHECK_EVERY_STEPS:
            return
        resident = heap.resident_bytes()
        if self._level is None:
            self._level = resident
        elif resident > self._level + self._allowance:
            heap.release_free_pages()
            # What is still resident is in use, as new gradients are.
            self._level = max(self._level, heap.resident_bytes())
