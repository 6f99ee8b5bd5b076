"""Room on a device for anchors, so that an addition need not tell the host how many it made."""

from typing import NamedTuple

import torch
from torch import Tensor

from tapeless import dry_run
from tapeless.ops.stream.state import Anchors, Stream

_FIRST_SLOT = 2


class Harvest(NamedTuple):
    anchors: list[Anchors | None] | None
    """For each addition; None if they did not all fit."""
    total: int
    non_finite: int
    """How many are for an element that turned infinite or NaN."""


class Pool:
    """For ``capacity`` anchors from as many as ``additions``. Any more are only counted."""

    def __init__(self, like: Tensor, capacity: int, additions: int) -> None:
        self.capacity = capacity
        # An index, a value and a residual. Float64 holds each exactly, whatever the stream's type.
        self.entries = like.new_empty((max(capacity, 1), 3), dtype=torch.float64)
        # All anchors, the non-finite ones, and then each addition's.
        self.tallies = like.new_zeros(_FIRST_SLOT + additions, dtype=torch.int64)
        self._dtypes: list[tuple[torch.dtype, torch.dtype]] = []

    def next_slot(self, stream: Stream) -> int:
        """The index in ``tallies`` for an addition to ``stream``."""
        slot = _FIRST_SLOT + len(self._dtypes)
        if slot == len(self.tallies):
            raise ValueError(f"This pool is for {len(self._dtypes)} additions.")
        self._dtypes.append((stream.value.dtype.to_real(), stream.residual.dtype))
        return slot

    def harvest(self) -> Harvest:
        """Waits for the device, once. The result shares no memory with the pool."""
        if dry_run.state.is_active:
            return Harvest([None] * len(self._dtypes), 0, 0)
        total, non_finite, *counts = self.tallies.tolist()
        if total > self.capacity:
            return Harvest(None, total, non_finite)
        anchors: list[Anchors | None] = []
        first = 0
        for count, dtypes in zip(counts, self._dtypes, strict=False):
            anchors.append(
                _anchors(self.entries[first : first + count], *dtypes) if count else None
            )
            first += count
        return Harvest(anchors, total, non_finite)


def _anchors(entries: Tensor, value_type: torch.dtype, residual_type: torch.dtype) -> Anchors:
    indices, values, residuals = entries.unbind(1)
    return Anchors(
        indices.long(), values.to(value_type, copy=True), residuals.to(residual_type, copy=True)
    )
