"""Measuring the plain step that suits a force, so that its scale does not matter."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tapeless.equilibrium.coupling import force_apart
from tapeless.equilibrium.problem import Array, Groups, column, wide_lengths

# For each feature.
_SHIFT = 0.01
_SHORTEST_SHIFT_IN_EPSILONS = 256
_LEAST_CHANGE_IN_EPSILONS = 4
_LONGER_SHIFT, _SHIFT_TRIES = 64, 5
# A plain step that changes the force by more than this share of it has passed the root.
_LARGEST_TURN = 1.25
_SHORTER_STEP, _STEP_TRIES = 4, 12


def plain_step(groups: Groups, state: Tensor, force: Tensor) -> Array:
    """For each group, a power of two. It is 1 for ``f(z) - z`` with a contraction ``f``."""
    probed = functools.partial(groups.probed, groups.filled(True), others=force)
    step = step_for(_stiffness(groups, state, force, probed))
    # Where the force is flat it may be about to bend, so a long step is tried first.
    is_long = step > 2
    for _ in range(_STEP_TRIES):
        if not is_long.any():
            break
        stepped = torch.addcmul(state, force, column(step * is_long, state))
        moved = groups.probed(is_long, stepped, force)
        is_long &= ~(wide_lengths(moved - force) <= _LARGEST_TURN * wide_lengths(force))
        step = np.where(is_long, step / _SHORTER_STEP, step)
    return step


def require_apart(groups: Groups, state: Tensor, force: Tensor) -> None:
    """Raises ``Coupled`` if one sample feels a shift of another."""
    _stiffness(groups, state, force, functools.partial(force_apart, groups, state, force))


def step_for(stiffness: Array) -> Array:
    """``stiffness`` is how much the force changes for a unit move in a random direction."""
    is_known = (stiffness > 0) & np.isfinite(stiffness)
    step: Array = np.exp2(-np.log2(np.where(is_known, stiffness, 1)).round().clip(-120, 120))
    return step


def shortest_shift(groups: Groups, size: Array) -> Array:
    """For each feature of a state of that size: one that its rounding does not blur."""
    return min(_SHORTEST_SHIFT_IN_EPSILONS * groups.eps, math.sqrt(groups.eps)) * size


def _stiffness(
    groups: Groups, state: Tensor, force: Tensor, force_at: Callable[[Tensor], Tensor]
) -> Array:
    size, pull = wide_lengths(state) / groups.unit, wide_lengths(force) / groups.unit
    usual, own = max(_SHIFT, math.sqrt(groups.eps)), np.maximum(size, pull)
    shortest = shortest_shift(groups, size)
    shift = np.fmax(np.where(own > 0, np.fmin(own, usual), usual), shortest)
    for _ in range(_SHIFT_TRIES):
        moved = force_at(torch.addcmul(state, groups.direction, column(shift, state)))
        change = wide_lengths(moved - force) / groups.unit
        stiffness: Array = change / shift
        is_lost = (change <= _LEAST_CHANGE_IN_EPSILONS * groups.eps * pull) & (pull > 0)
        is_outside = ~np.isfinite(change) & np.isfinite(own) & (shift > _LONGER_SHIFT * shortest)
        if not (is_lost | is_outside).any():
            break
        shift = np.where(is_lost, np.fmax(_LONGER_SHIFT * shift, np.fmax(pull, usual)), shift)
        shift = np.where(is_outside, shift / _LONGER_SHIFT, shift)
    return stiffness
