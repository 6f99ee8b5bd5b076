"""Forces in which one sample depends on another, as with a graph's nodes or batch statistics."""

import numpy as np
import torch
from torch import Tensor

from tapeless import dry_run
from tapeless.equilibrium.jacobian import Jacobian
from tapeless.equilibrium.problem import Array, Groups, choose, to_device, wide_lengths
from tapeless.equilibrium.samples import scaled, sizes


class Coupled(Exception):
    """The samples pull on each other, and must be solved as one."""


def force_apart(groups: Groups, state: Tensor, force: Tensor, shifted: Tensor) -> Tensor:
    """The force at ``shifted``, by half of the samples at a time. Raises if the others feel it."""
    some = _scattered(groups.count) < 0.5
    first, second = (
        groups.probed(groups.filled(True), choose(half, shifted, state), force)
        for half in (some, ~some)
    )
    own, felt = choose(some, first, second), choose(some, second, first)
    if not torch.equal(felt, force):
        stiffness = wide_lengths(own - force) / wide_lengths(shifted - state)
        # Kernels that sum in no fixed order differ this much from call to call.
        terms = stiffness * wide_lengths(state) + wide_lengths(force)
        if (wide_lengths(felt - force) > min(8 * groups.eps, 1e-3) * terms).any():
            raise Coupled
    return own


def couples_samples(jacobian: Jacobian, direction: Tensor, pulled: Tensor) -> bool:
    """``pulled`` is the Jacobian's ``vjp`` of ``direction``."""
    if len(direction) < 2:
        return False
    # Powers of two, so that a force without coupling gives the very same bits.
    powers = np.exp2(np.floor(4 * _scattered(len(direction))))
    factors = to_device(powers, direction.real)
    expected = scaled(pulled, factors)
    gap = sizes(jacobian.vjp(scaled(direction, factors)) - expected)
    return dry_run.ever(gap > 4 * torch.finfo(direction.dtype).eps * sizes(expected))


def _scattered(count: int) -> Array:
    """A number between 0 and 1 for each sample, far from its neighbours'."""
    return np.arange(count) * 0.618034 % 1
