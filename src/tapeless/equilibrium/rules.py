"""How a fixed point gets its gradient."""

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from tapeless.equilibrium.point import Point, Rows, Slope
from tapeless.equilibrium.problem import to_device
from tapeless.equilibrium.progress import DIVERGED_GROWTH
from tapeless.equilibrium.report import Solution, SolveReport, Status
from tapeless.equilibrium.samples import ratio, scaled, sizes, zeroed
from tapeless.equilibrium.solvers import Euler, Solver, require_solver
from tapeless.options import positive, require_magnitude

_EULER_STEPS_PER_ANDERSON_STEP = 3


class GradientRule:
    """What ``gradient=`` takes."""

    solver: Solver | None = None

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

    Memory is that of one call of the force, and of two or three for a second derivative.
    ``solver`` is by default the layer's own.
    """

    solver: Solver | None = None

    def adjoint(self, point: Point, slope: Slope, solver: Solver) -> Solution:
        def rest_of(some: Point, rows: Rows) -> Callable[[Tensor], Tensor]:
            return functools.partial(some.rest, slope=slope.value[rows])

        rest = functools.partial(point.rest, slope=slope.value)
        return solver.solve(point.linear_problem(rest, slope.value, rest_of))


@dataclass(frozen=True)
class Truncated(AdjointRule):
    """The phantom gradient: that of ``steps`` steps ``z += step * force(z)`` from the fixed point.

    It costs that many products in the memory of one, whatever the force, and is biased unless they
    suffice to converge. ``step`` is by default half the plain step, or 0.5 for ``f(z) - z``.
    """

    steps: int = 5
    _: KW_ONLY
    step: float | None = None

    name = "truncated adjoint"

    def __post_init__(self) -> None:
        positive("steps", self.steps)
        if self.step is not None:
            require_magnitude("step", self.step)

    def adjoint(self, point: Point, slope: Slope, solver: Solver) -> Solution:
        step = to_device(np.atleast_1d(self.step or point.step / 2), slope.value.real)
        adjoint, rest = torch.zeros_like(slope.value), slope.value
        for _ in range(self.steps):
            adjoint = adjoint + scaled(rest, step)
            rest = point.rest(adjoint, slope.value)
        residual = ratio(sizes(point.grouped(rest)), sizes(point.grouped(slope.value)))
        residual = residual.expand(len(rest)).to(rest.real.dtype, copy=True)
        status = torch.where(residual <= DIVERGED_GROWTH, Status.TRUNCATED, Status.DIVERGED)
        steps, unknown = torch.full_like(status, self.steps), torch.full_like(residual, math.nan)
        report = SolveReport(residual, steps, status, unknown)
        return Solution(zeroed(adjoint, status == Status.DIVERGED), report)


@dataclass(frozen=True)
class Unroll(GradientRule):
    """Backpropagate through Euler steps from the start, as plain autograd does.

    Memory grows with the steps, so this is a reference, and the way to third derivatives. The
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
            "gradient must be Implicit(), Propagation(), Truncated() or Unroll(), but got "
            f"{gradient!r}."
        )
