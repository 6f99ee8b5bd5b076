"""How a fixed point gets its gradient."""

from dataclasses import dataclass

import torch

from tapeless.equilibrium.point import Point, Slope
from tapeless.equilibrium.progress import Problem
from tapeless.equilibrium.report import Solution
from tapeless.equilibrium.solvers import Euler, Solver, require_solver

_EULER_STEPS_PER_ANDERSON_STEP = 3


class GradientRule:
    """What ``gradient=`` takes."""

    solver: Solver | None

    def __post_init__(self) -> None:
        if self.solver is not None:
            require_solver(self.solver)


class AdjointRule(GradientRule):
    """Estimates the ``a`` of ``J^T a = -slope``. Backward through ``<a, force>`` does the rest."""

    name = "adjoint solve"
    advice = ""
    needs_jvp = False

    def require_supported(self, dtype: torch.dtype) -> None:
        pass

    def adjoint(self, point: Point, slope: Slope, solver: Solver) -> Solution:
        raise NotImplementedError


@dataclass(frozen=True)
class Implicit(AdjointRule):
    """Solve for the exact gradient with vector-Jacobian products, by the implicit function theorem.

    Memory is that of one call of the force. ``solver`` is by default the layer's own.
    """

    solver: Solver | None = None

    def adjoint(self, point: Point, slope: Slope, solver: Solver) -> Solution:
        problem = Problem(
            lambda adjoint: point.rest(adjoint, slope.value),
            torch.zeros_like(slope.value),
            point.force.traits.step,
            point.grouping,
            drive=slope.value,
        )
        return solver.solve(problem)


@dataclass(frozen=True)
class Unroll(GradientRule):
    """Backpropagate through Euler steps from the start, as plain autograd does.

    Memory grows with the steps, so this is a reference, and the way to higher derivatives. The
    steps go on until the state has converged and has forgotten its start. They are ``solver``'s,
    or the layer's; in place of Anderson's they are of length 0.1, and up to three times as many.
    """

    solver: Euler | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.solver, Euler | None):
            raise TypeError(
                f"Unroll's solver must be an Euler, but got {self.solver!r}. An extrapolation "
                "that suits the state need not suit its gradient."
            )

    def euler(self, layers: Solver) -> Euler:
        solver = self.solver or layers
        if isinstance(solver, Euler):
            return solver
        return Euler(tol=solver.tol, max_steps=_EULER_STEPS_PER_ANDERSON_STEP * solver.max_steps)


def require_rule(gradient: object) -> None:
    if not isinstance(gradient, GradientRule):
        raise TypeError(
            f"gradient must be Implicit(), Propagation() or Unroll(), but got {gradient!r}."
        )
