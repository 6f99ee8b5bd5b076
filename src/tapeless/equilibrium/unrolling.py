"""Euler steps on autograd's tape."""

import torch
from torch import Tensor

from tapeless.eager import uncompiled
from tapeless.equilibrium.force import Force
from tapeless.equilibrium.report import Solution, SolveReport, Status
from tapeless.equilibrium.samples import normalised, probe, ratio, sizes
from tapeless.equilibrium.solvers import Euler


def unroll(force: Force, x: Tensor, start: Tensor, root: Tensor, euler: Euler) -> Solution:
    """The residual is the share of a gradient that would reach the start, and so be lost.

    A start at the root has converged before any step, and would otherwise get no gradient at all.
    """
    tol = euler.tolerance(start.dtype)
    state, echo = start.detach(), normalised(probe(start))
    scale = torch.maximum(sizes(root), sizes(start))
    for steps in range(1, euler.max_steps + 1):
        with torch.no_grad():
            pulled = force.linearise(state.detach(), x.detach()).vjp(echo)
            echo = torch.add(echo, pulled, alpha=euler.step)
        with uncompiled():
            value = force.rehearse(state, x)
        state = torch.add(state, value, alpha=euler.step)
        residual = torch.maximum(sizes(echo), ratio(sizes(value.detach()), scale))
        if steps >= euler.min_steps and not ((residual > tol) & residual.isfinite()).any():
            break
    # The flow may lead to another root than the solver's, whose gradient this is then not.
    distance = ratio(sizes(state.detach() - root), scale)
    residual = torch.where(distance > max(tol, 1e-4) ** 0.5, distance.maximum(residual), residual)
    status = torch.where(residual <= tol, Status.CONVERGED, Status.MAX_STEPS)
    status.masked_fill_(~residual.isfinite(), Status.DIVERGED)
    residual = residual.to(torch.promote_types(start.dtype.to_real(), torch.float32))
    report = SolveReport(residual, torch.full_like(status, steps), status, residual.clone())
    return Solution(state, report)
