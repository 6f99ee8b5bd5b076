"""Cutting per-sample weights into tiles: a slice of the weight's rows, for a group of samples."""

from torch import Tensor

_TILE_ELEMENTS = 2**20
# An accelerator needs much more work to repay launching a kernel.
_ACCELERATOR_TILE_ELEMENTS = 2**24
_FEWEST_ROWS = 64


class Tiling:
    """For ``x`` of ``(samples, tokens, inputs)``, none of which is zero.

    Each slice costs a pass over the outputs, and each group one over the parameters. A slice has
    as many rows as there are tokens, so that the first cost stays below the tile's own. One sample
    may then exceed the usual size of a tile, but not that of its own output.
    """

    def __init__(self, x: Tensor, outputs: int) -> None:
        samples, tokens, inputs = x.shape
        elements = _TILE_ELEMENTS if x.is_cpu else _ACCELERATOR_TILE_ELEMENTS
        rows = max(tokens, _FEWEST_ROWS, elements // (samples * outputs))
        self.slices = _even_slices(inputs, rows)
        sample_elements = self.slices[0].stop * outputs
        self.groups = _even_slices(samples, max(1, elements // sample_elements))
        self._buffer = x.new_empty(self.groups[0].stop * sample_elements)
        self._outputs = outputs

    def tile(self, group: slice, rows: slice) -> Tensor:
        """Contiguous room for ``(samples, rows, outputs)``, which all tiles share."""
        samples, count = group.stop - group.start, rows.stop - rows.start
        return self._buffer[: samples * count * self._outputs].view(samples, count, self._outputs)


def _even_slices(size: int, longest: int) -> list[slice]:
    count = -(-size // longest)
    step = -(-size // count)
    return [slice(first, min(first + step, size)) for first in range(0, size, step)]
