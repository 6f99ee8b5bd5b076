"""Cutting per-sample weights into tiles: a slice of the weight's rows, for a group of samples."""

import math
from collections.abc import Sequence

from torch import Tensor

_TILE_ELEMENTS = 2**20
# An accelerator needs much more work to repay launching a kernel.
_ACCELERATOR_TILE_ELEMENTS = 2**24
_FEWEST_ROWS = 64


class Tiling:
    """For ``x`` of ``(samples, tokens, inputs)``, none of which is zero.

    A tile has a fixed size, or ``share`` of the output's if that is more. Each of the ``slices``
    costs a pass over the outputs, and each of the ``groups`` one over the parameters. A slice has
    as many rows as there are tokens, which keeps the first cost below the tile's own; so a tile
    may also be as large as one sample's output.
    """

    def __init__(self, x: Tensor, outputs: int, share: float) -> None:
        samples, tokens, inputs = x.shape
        least = _TILE_ELEMENTS if x.is_cpu else _ACCELERATOR_TILE_ELEMENTS
        elements = max(least, int(share * samples * tokens * outputs))
        rows = max(tokens, _FEWEST_ROWS, elements // (samples * outputs))
        self.slices = _even_slices(inputs, rows)
        self.groups = _even_slices(samples, max(1, elements // (self.slices[0].stop * outputs)))
        self._room, self._outputs = Room(x), outputs

    def tile(self, group: slice, rows: slice) -> Tensor:
        """``(samples, rows, outputs)``, in memory that all tiles share."""
        return self._room.view((group.stop - group.start, rows.stop - rows.start, self._outputs))


class Room:
    """Memory for one contiguous temporary at a time."""

    def __init__(self, like: Tensor) -> None:
        self._buffer = like.new_empty(0)

    def view(self, shape: Sequence[int]) -> Tensor:
        size = math.prod(shape)
        if size > self._buffer.numel():
            self._buffer = self._buffer.new_empty(size)
        return self._buffer[:size].view(shape)


def _even_slices(size: int, longest: int) -> list[slice]:
    count = -(-size // longest)
    step = -(-size // count)
    return [slice(first, min(first + step, size)) for first in range(0, size, step)]
