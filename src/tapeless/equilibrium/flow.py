"""Following ``dz/dt = force(z)`` faithfully, by Bogacki and Shampine's rule of third order."""

import numpy as np
import torch
from torch import Tensor

from tapeless.equilibrium.problem import Array, Groups, choose, column, wide_lengths
from tapeless.equilibrium.progress import DIVERGED_GROWTH

CALLS_PER_STEP = 3

# A step's error may be this share of its own length, and this share of the state's.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 0.01, 1e-5
# At rest nothing would stop the step from growing.
_LONGEST_STEP = 1024
# On a cycle, a path is this many times as long as the way that it gains.
_DETOUR = 3
_JITTER = 10


class Flow:
    """Each group has its own step. A token's is never longer than an earlier token's."""

    def __init__(self, groups: Groups, state: Tensor, force: Tensor, step: Array) -> None:
        self._groups = groups
        self.state, self.force = state, force
        self._first_step = self._step = step / 2
        self._peak = wide_lengths(force)
        self._largest_force = DIVERGED_GROWTH * np.fmax(self._peak, groups.unit / step)
        self.has_escaped = groups.filled(False)
        self.circles = groups.filled(False)
        """Whether its latest stretch kept coming back, and did not slow down."""

    def follow(self, counts: Array) -> Array:
        """Try that many steps. Returns how many each group did try."""
        origin, tried = self.state, self._groups.filled(0)
        path, peak = np.zeros((2, self._groups.count))
        while (moving := (tried < counts) & ~self.has_escaped).any():
            path += self._try_step(moving)
            tried += moving
            size = wide_lengths(self.force)
            peak = np.fmax(peak, size)
            self.has_escaped |= moving & (size > self._largest_force)
        # Near a root, the steps' own errors go to and fro.
        jitter = _JITTER * tried * max(_ABSOLUTE_ERROR, self._groups.eps) * wide_lengths(origin)
        detours = path > _DETOUR * wide_lengths(self.state - origin) + jitter
        # A short last stretch cannot show a cycle that an earlier one has shown.
        self.circles = np.where(
            tried > 0, (detours | self.circles) & (2 * peak > self._peak), self.circles
        )
        self._peak = np.where(tried > 0, peak, self._peak)
        return tried

    def push(self, chosen: Array, distance: Array) -> None:
        """Off an unstable root, on which only a symmetry can have held it."""
        pushed = torch.addcmul(self.state, self._groups.direction, column(distance, self.state))
        self.state = choose(chosen, pushed, self.state)
        self.force = choose(chosen, self._groups.force(self.state), self.force)
        self._step = np.where(chosen, self._first_step, self._step)

    def _try_step(self, moving: Array) -> Array:
        """Returns how far each group has moved."""
        groups, state, first = self._groups, self.state, self.force
        step = column(self._step, state)

        def stage(slope: Tensor, share: float) -> tuple[Tensor, Tensor]:
            there = choose(moving, torch.addcmul(state, slope, step, value=share), state)
            return there, groups.force_on(moving, there, first)

        second = stage(first, 1 / 2)[1]
        third = stage(second, 3 / 4)[1]
        end, last = stage(torch.add(first, second, alpha=3 / 2).add_(third, alpha=2), 2 / 9)
        gap = (first * (-5 / 72)).add_(second, alpha=1 / 12).add_(third, alpha=1 / 9)
        error = self._step * wide_lengths(gap.add_(last, alpha=-1 / 8))
        move = wide_lengths(end - state)
        allowed = _RELATIVE_ERROR * move + max(_ABSOLUTE_ERROR, groups.eps) * wide_lengths(state)
        error, allowed = (groups.so_far(np.hypot, moving * each) for each in (error, allowed))
        excess = np.nan_to_num(np.where(error == 0, 0, error / allowed), nan=np.inf)
        excess = groups.so_far(np.maximum, excess)
        accepted = moving & (excess <= 1)
        self.state, self.force = choose(accepted, end, state), choose(accepted, last, first)
        resized = self._step * np.clip(0.9 * excess**-0.5, 0.2, 2)
        resized = np.minimum(resized, _LONGEST_STEP * self._first_step)
        self._step = np.where(moving, resized, self._step)
        return np.where(accepted, move, 0)
