"""Forces in which one sample depends on another, as with a graph's nodes or batch statistics."""

import dataclasses

import torch
from torch import Tensor

from tapeless import dry_run
from tapeless.equilibrium.jacobian import Jacobian
from tapeless.equilibrium.progress import Problem
from tapeless.equilibrium.report import Solution
from tapeless.equilibrium.samples import probe, scaled, sizes, spread
from tapeless.equilibrium.solvers import Solver

# The test costs three calls of the force, which a shorter solve is spared.
_STEPS_BEFORE_TESTING = 50
_SHIFT = 0.01


class _Coupled(Exception):
    pass


def solve_apart_or_together(solver: Solver, problem: Problem) -> Solution:
    """Sample by sample; but if that is slow or fails, and they pull on each other, as one."""
    if len(problem.start) < 2 or solver.tol == 0:
        return solver.solve(problem)
    is_tested = False

    def test(state: Tensor) -> None:
        nonlocal is_tested
        if not is_tested and _moves_others(problem, state):
            raise _Coupled
        is_tested = True

    def watch(step: int, state: Tensor) -> None:
        if step == _STEPS_BEFORE_TESTING:
            test(state)

    try:
        solution = solver.solve(dataclasses.replace(problem, watch=watch))
        if not solution.report.converged.all():
            test(solution.state)
        return solution
    except _Coupled:
        pass
    return solver.solve(dataclasses.replace(problem, grouping="batch"))


def couples_samples(jacobian: Jacobian, state: Tensor) -> bool:
    if len(state) < 2:
        return False
    direction = probe(state)
    # Powers of two, so that a force without coupling gives the very same bits.
    factors = 2.0 ** (4 * _scattered(state)).floor()
    expected = scaled(jacobian.vjp(direction), factors)
    gap = sizes(jacobian.vjp(scaled(direction, factors)) - expected)
    return dry_run.ever(gap > 4 * torch.finfo(state.dtype).eps * sizes(expected))


def _moves_others(problem: Problem, state: Tensor) -> bool:
    """Whether shifting some samples changes the force on the rest."""
    state = state.nan_to_num(0, 0, 0)
    shifted = state + _SHIFT * (state.abs().median() + state.abs()).clamp(min=1e-6) * probe(state)
    value, some = problem.force(state), _scattered(state) < 0.5
    for moved in (some, ~some):
        gap = sizes(problem.force(torch.where(spread(moved, state), shifted, state)) - value)
        # Kernels that sum in no fixed order differ this much from call to call.
        noise = min(8 * torch.finfo(state.dtype).eps, 1e-3) * (sizes(state) + sizes(value))
        if (gap > noise)[~moved].any():
            return True
    return False


def _scattered(state: Tensor) -> Tensor:
    """A number between 0 and 1 for each sample, far from its neighbours'."""
    return torch.arange(len(state), device=state.device) * 0.618034 % 1
