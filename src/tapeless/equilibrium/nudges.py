"""How hard to push each sample, and how near rounding then lets its phases get."""

import math

import torch
from torch import Tensor

from tapeless import dry_run
from tapeless.equilibrium.point import Point, Slope
from tapeless.equilibrium.samples import probe, sizes

# A sample that the model already fits has next to no slope, and its nudge would drown in rounding.
_LEAST_SLOPE = 0.02
# Rounding is measured unless the tolerance is this many times what the state's own would cause.
_CLEAR_OF_ROUNDING = 64
_PROBE_IN_EPSILONS = 256
# A small state is probed again until this many numbers tell of its rounding.
_PROBED_NUMBERS = 32
_FLOOR_OVER_NOISE = 2
_HIGHEST_FLOOR = 0.03


class Scales:
    """Each tensor has one entry for each of the point's groups."""

    def __init__(self, point: Point, slope: Slope) -> None:
        self._point = point
        self._is_bare = slope.at is None
        self.steepness = sizes(point.grouped(slope.value))
        self._size = sizes(point.grouped(point.state))
        # Two guesses at how far the state can move before the force bends.
        self.unit = torch.full_like(self._size, point.grouped(point.state)[:1].numel() ** 0.5)
        self.own = torch.where(self._size > 0, self._size, self.unit)
        self._stiffness = point.stiffness if self._is_bare else point.force.traits.leak

    def nudges(self, nudge: float, reach: Tensor) -> Tensor:
        """Each group's own ``v``. A bare slope is made to move it by ``nudge * reach``."""
        balance = reach / self.steepness
        gains = (
            balance * self._stiffness if self._is_bare else (_LEAST_SLOPE * balance).clamp(min=1)
        )
        return nudge * gains.masked_fill(~gains.isfinite() | (gains == 0), 1)

    def floor(self, nudges: Tensor, tol: float) -> Tensor:
        """The residual at which rounding stops the phases."""
        pushes = (nudges * self.steepness).masked_fill(self.steepness == 0, math.inf)
        noise = self._stiffness * torch.finfo(self._point.state.dtype).eps * self._size
        if tol and dry_run.ever(_CLEAR_OF_ROUNDING * noise > tol * pushes):
            noise = torch.fmax(noise, _FLOOR_OVER_NOISE * _rounding(self._point))
        return (noise / pushes).nan_to_num(0).clamp(max=_HIGHEST_FLOOR)


def _rounding(point: Point) -> Tensor:
    """Of one call of the force. Over so short a step, a second difference holds nothing else."""
    state, bends = point.state, []
    share = _PROBE_IN_EPSILONS * torch.finfo(state.dtype).eps
    for seed in range(math.ceil(_PROBED_NUMBERS / max(state[:1].numel(), 1))):
        step = share * state * probe(state, seed)
        bend = point.force_at(state + 2 * step) - 2 * point.force_at(state + step) + point.value
        bends.append(point.grouped(bend))
    return sizes(torch.stack(bends, 1)) / math.sqrt((1 + 2**2 + 1) * len(bends))
