"""Equilibrium propagation: the gradient from how a nudge moves the fixed point."""

import functools
import math
from collections import deque
from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from tapeless import dry_run
from tapeless.equilibrium.nudges import Scales
from tapeless.equilibrium.phases import Phases, require_holomorphic
from tapeless.equilibrium.point import Point, Rows, Slope
from tapeless.equilibrium.report import Solution, SolveReport, Status, is_lost
from tapeless.equilibrium.rules import AdjointRule
from tapeless.equilibrium.samples import ratio, sizes, spread
from tapeless.equilibrium.solvers import Solver
from tapeless.options import at_least, positive, require_flag, require_magnitude

_STEPS_BETWEEN_ESTIMATES = 10
# In terms of |J^T a + slope| / |slope|: above the first, another reach is tried; above the second,
# the estimate is refused. A kink that the phases straddle stays below that. A large nudge asks for
# bias, and raises both.
_SUSPECT_MISFIT, _REFUSED_MISFIT = 0.02, 0.5
_USELESS_MISFIT = 0.9
_MISFIT_PER_NUDGE = 10
_OTHER_REACH = 4
_REPEAT_SPACING = 1 / 128


@dataclass(frozen=True)
class Propagation(AdjointRule):
    """Nudge the state against the loss's gradient, let it settle, and read off where it went.

    With ``v`` the ``nudge``, ``points=1`` is one-sided, with a bias of order ``v``; 2 is symmetric,
    ``v**2``; more are holomorphic, ``v**points``, and need a force that takes complex states. In a
    model, ``v`` scales the gradient of the summed loss. In ``nn.Equilibrium``, whose loss may have
    any scale, each sample is moved by about ``v`` times the size of its state.

    ``correct`` cancels the asymmetry of the force's Jacobian; without it the rule is right only for
    a force that is the gradient of an energy. The correction needs products with ``J^T``, so this
    is not free of backpropagation. ``track`` takes it at the phases' mean, not at the fixed point.

    ``solver`` is by default the layer's own. If a sample's phases end unconverged, an estimate from
    every tenth step is at hand: ``keep_steadiest`` takes the one that changed least, and
    ``average_last`` instead the mean of that many. ``repeats`` averages whole solves, whose nudges
    differ by about 1% so that their rounding does.
    """

    nudge: float = 0.002
    _: KW_ONLY
    points: int = 2
    track: bool = False
    correct: bool = True
    solver: Solver | None = None
    keep_steadiest: bool = False
    average_last: int = 0
    repeats: int = 1

    name = "solve of the nudged phases"
    advice = "Too large a nudge diverges, and too small a one is lost in rounding. "
    needs_jvp = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_magnitude("nudge", self.nudge)
        positive("points", self.points)
        positive("repeats", self.repeats)
        at_least(0, "average_last", self.average_last)
        for name in ("track", "correct", "keep_steadiest"):
            require_flag(name, getattr(self, name))

    def require_supported(self, dtype: torch.dtype) -> None:
        if dtype not in (torch.float32, torch.float64):
            raise TypeError(
                f"Propagation needs a float32 or float64 state, but got {dtype}. Keep the weights "
                "in float32 and use autocast, or use gradient=Implicit()."
            )

    def adjoint(self, point: Point, slope: Slope, solver: Solver) -> Solution:
        if self.points > 2:
            require_holomorphic(point)
        scales = Scales(point, slope)
        solution = self._repeated(point, slope, solver, scales, scales.own)
        if not self.correct:
            return solution
        allowed = _MISFIT_PER_NUDGE * self.nudge + solver.tolerance(point.state.dtype)
        misfit = _misfit(point, slope, solution.state)
        # A bare slope has no scale, and the state's size is only a guess at one.
        suspect = ~solution.report.converged | ~(misfit <= _SUSPECT_MISFIT + allowed)
        suspect &= (scales.own / scales.unit).log().abs() > math.log(_OTHER_REACH)
        if slope.at is None and solver.tol != 0 and dry_run.ever(suspect):
            other = self._repeated(point, slope, solver, scales, scales.unit)
            no_better = solution.report.converged & (misfit <= _misfit(point, slope, other.state))
            solution = _chosen(suspect & other.report.converged & ~no_better, other, solution)
            misfit = _misfit(point, slope, solution.state)
        adjoint, report = solution
        bound = min(_REFUSED_MISFIT + allowed, _USELESS_MISFIT) + report.residual
        biased = ~is_lost(report) & ~(misfit <= bound)
        return Solution(adjoint, _marked(report, biased, Status.BIASED, misfit))

    def _repeated(
        self, point: Point, slope: Slope, solver: Solver, scales: Scales, reach: Tensor
    ) -> Solution:
        solutions = []
        for repeat in range(self.repeats):
            nudges = scales.nudges(self.nudge * (1 + repeat * _REPEAT_SPACING), reach)
            floor = scales.floor(nudges, solver.tolerance(point.state.dtype))
            solutions.append(self._solve(point, slope, solver, nudges, floor))
        states, reports = zip(*solutions, strict=True)
        report = functools.reduce(_together, reports)
        return Solution(torch.stack(states).mean(0), report)

    def _solve(
        self, point: Point, slope: Slope, solver: Solver, nudges: Tensor, floor: Tensor
    ) -> Solution:
        def phases_of(some: Point, rows: Rows) -> Phases:
            options = {"correct": self.correct, "track": self.track}
            return Phases(some, slope.of(rows), nudges[rows], self.points, **options)

        phases = phases_of(point, slice(None))
        estimates = _Estimates(phases, self.average_last)
        keeps_estimates = self.keep_steadiest or self.average_last
        problem = point.linear_problem(
            phases.force, phases.drive(), lambda *some: phases_of(*some).force
        )
        problem = replace(problem, floor=floor, watch=estimates.watch if keeps_estimates else None)
        offsets, report = solver.solve(problem)
        adjoint = phases.estimate(offsets)
        if (chosen := estimates.chosen()) is None:
            return Solution(adjoint, report)
        kept = ~report.converged & (report.status != Status.NON_FINITE)
        adjoint = torch.where(spread(kept, adjoint), chosen.nan_to_num(0, 0, 0), adjoint)
        if self.correct:
            # What counts is whether the kept estimate beats none at all, not how the phases ended.
            misfit = _misfit(point, slope, adjoint)
            status = torch.where(misfit < 1, Status.MAX_STEPS, Status.DIVERGED)
            report = _marked(report, kept, status, misfit.fmin(report.residual))
        return Solution(adjoint, report)


def _misfit(point: Point, slope: Slope, adjoint: Tensor) -> Tensor:
    """For each group, how far ``adjoint`` is from solving ``J^T a = -slope``."""
    rest = point.rest(adjoint, slope.value)
    return ratio(sizes(point.grouped(rest)), sizes(point.grouped(slope.value)))


def _marked(
    report: SolveReport, samples: Tensor, status: Status | Tensor, residual: Tensor
) -> SolveReport:
    residual = torch.where(samples, residual.to(report.residual.dtype), report.residual)
    return replace(report, residual=residual, status=torch.where(samples, status, report.status))


def _together(first: SolveReport, second: SolveReport) -> SolveReport:
    is_worse = first.converged | is_lost(second)
    return SolveReport(
        first.residual.maximum(second.residual),
        first.steps + second.steps,
        torch.where(is_worse, second.status, first.status),
        first.error.maximum(second.error),
    )


def _chosen(samples: Tensor, these: Solution, others: Solution) -> Solution:
    state = torch.where(spread(samples, these.state), these.state, others.state)
    report = _marked(others.report, samples, these.report.status, these.report.residual)
    error = torch.where(samples, these.report.error, others.report.error)
    return Solution(state, replace(report, error=error))


class _Estimates:
    """The estimates of every tenth step, in memory that does not grow with their number."""

    def __init__(self, phases: Phases, average_last: int) -> None:
        self._phases = phases
        self._averages = average_last > 0
        self._last: deque[Tensor] = deque(maxlen=max(average_last, 1))
        self._steadiest: Tensor | None = None
        self._least_changes = torch.tensor(math.inf)

    def watch(self, step: int, offsets: Tensor) -> None:
        if step % _STEPS_BETWEEN_ESTIMATES:
            return
        estimate = self._phases.estimate(offsets)
        changes = sizes(estimate - self._last[-1] if self._last else estimate)
        if self._steadiest is None:
            self._steadiest, self._least_changes = estimate, changes
        steadier = spread(changes < self._least_changes, estimate)
        self._steadiest = torch.where(steadier, estimate, self._steadiest)
        self._least_changes = self._least_changes.fmin(changes)
        self._last.append(estimate)

    def chosen(self) -> Tensor | None:
        if self._averages and self._last:
            return torch.stack(tuple(self._last)).mean(0)
        return self._steadiest
