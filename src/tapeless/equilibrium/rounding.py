"""States too large for their dtype to hold to the tolerance.

Near 1e5, float32's numbers are 0.008 apart. That is harmless if the force takes no notice of so
small a distance, and spoils the gradient if it does.
"""

import dataclasses
import math

import torch
from torch import Tensor

from tapeless.equilibrium.force import Force
from tapeless.equilibrium.report import Solution, Status
from tapeless.equilibrium.samples import as_real, probe, scaled, sizes
from tapeless.errors import is_out_of_memory

# The Jacobian is compared this many errors away, as a shorter shift would be rounded off.
_REACH = 2


def accept_harmless(solution: Solution, force: Force, x: Tensor, tol: float) -> Solution:
    """Where it is harmless, the error is measured against the state's whole size."""
    state, report = solution
    if not (rounded := report.status == Status.ROUNDED).any():
        return solution
    size, unit = sizes(state), math.sqrt(as_real(state[0]).numel())
    distance = report.error * size.clamp(max=unit)
    error = (distance / size.clamp(min=unit)).to(report.error.dtype)
    harmless = rounded & (error <= tol)
    if harmless.any():
        harmless &= ~_bends(force, state, x, harmless * distance * _REACH / unit, tol)
    status = report.status.masked_fill(harmless, Status.CONVERGED)
    error = torch.where(harmless, error, report.error)
    return Solution(state, dataclasses.replace(report, status=status, error=error))


def _bends(force: Force, state: Tensor, x: Tensor, shift: Tensor, tol: float) -> Tensor:
    with torch.inference_mode(False), torch.no_grad():
        state, x, direction = state.clone(), x.clone(), probe(state)
        shifted = state + scaled(probe(state, 1), shift.nan_to_num(0).clone())
        try:
            here, there = (force.linearise(z, x).vjp(direction) for z in (state, shifted))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # Autograd cannot follow this force, so it has no gradient to spoil.
            return torch.zeros_like(shift, dtype=torch.bool)
    return ~(sizes(there - here) <= _REACH * tol * sizes(here))
