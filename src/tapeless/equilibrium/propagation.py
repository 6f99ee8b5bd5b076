"""Equilibrium propagation: the gradient from how a nudge moves the fixed point."""

import math
from collections import deque
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from tapeless.equilibrium.phases import Phases, require_holomorphic
from tapeless.equilibrium.point import Point, Slope
from tapeless.equilibrium.progress import Problem
from tapeless.equilibrium.report import Solution, SolveReport
from tapeless.equilibrium.rules import AdjointRule
from tapeless.equilibrium.samples import probe, sizes, spread
from tapeless.equilibrium.solvers import Solver
from tapeless.options import at_least, positive, require_flag, require_magnitude

_STEPS_BETWEEN_ESTIMATES = 10
# A sample that the model already fits has next to no slope, and its nudge would drown in rounding.
_LEAST_SLOPE = 0.02
# Rounding is measured unless the tolerance is this many times what the state's own would cause.
_CLEAR_OF_ROUNDING = 8
_PROBE_IN_EPSILONS = 256
# A small state is probed again until this many numbers tell of its rounding.
_PROBED_NUMBERS = 32
_FLOOR_OVER_NOISE = 2
_HIGHEST_FLOOR = 0.03
_REPEAT_SPACING = 1 / 128


@dataclass(frozen=True)
class Propagation(AdjointRule):
    """Nudge the state against the loss's gradient, let it settle, and read off where it went.

    With ``v`` the ``nudge``, ``points=1`` is one-sided, with a bias of order ``v``; 2 is symmetric,
    ``v**2``; more are holomorphic, ``v**points``, and need a force that takes complex states. In a
    model, ``v`` scales the gradient of the summed loss. In ``nn.Equilibrium``, whose loss may have
    any scale, the push on a sample is ``v`` times the size of its state.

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
        solutions = [
            self._solve(point, slope, solver, self.nudge * (1 + repeat * _REPEAT_SPACING))
            for repeat in range(self.repeats)
        ]
        states, reports = zip(*solutions, strict=True)
        report = SolveReport(
            torch.stack([each.residual for each in reports]).amax(0),
            torch.stack([each.steps for each in reports]).sum(0),
            torch.stack([each.status for each in reports]).amax(0),
        )
        return Solution(torch.stack(states).mean(0), report)

    def _solve(self, point: Point, slope: Slope, solver: Solver, nudge: float) -> Solution:
        nudges, floor = _nudges_and_floor(point, slope, nudge, solver.tolerance(point.state.dtype))
        phases = Phases(point, slope, nudges, self.points, correct=self.correct, track=self.track)
        estimates = _Estimates(phases, self.average_last)
        keeps_estimates = self.keep_steadiest or self.average_last
        drive = phases.drive()
        problem = Problem(
            phases.force,
            torch.zeros_like(drive),
            point.force.traits.step,
            point.grouping,
            drive=drive,
            floor=floor,
            watch=estimates.watch if keeps_estimates else None,
        )
        offsets, report = solver.solve(problem)
        adjoint = phases.estimate(offsets)
        if (chosen := estimates.chosen()) is not None:
            usable = ~report.converged & sizes(chosen).isfinite()
            adjoint[usable] = chosen[usable]
        return Solution(adjoint, report)


def _nudges_and_floor(
    point: Point, slope: Slope, nudge: float, tol: float
) -> tuple[Tensor, Tensor]:
    """For each group: its own ``v``, and the residual at which rounding stops its phases."""
    state, steepness = sizes(point.grouped(point.state)), sizes(point.grouped(slope.value))
    unit = math.sqrt(point.grouped(point.state)[:1].numel())
    balance = torch.where(state > 0, state, unit) / steepness
    gains = balance if slope.at is None else (_LEAST_SLOPE * balance).clamp(min=1)
    nudges = nudge * gains.masked_fill(steepness == 0, 1)
    pushes = (nudges * steepness).masked_fill(steepness == 0, math.inf)
    noise = point.force.traits.leak * torch.finfo(point.state.dtype).eps * state
    if tol and (_CLEAR_OF_ROUNDING * noise > tol * pushes).any():
        noise = torch.fmax(noise, _FLOOR_OVER_NOISE * _rounding(point))
    return nudges, (noise / pushes).nan_to_num(0).clamp(max=_HIGHEST_FLOOR)


def _rounding(point: Point) -> Tensor:
    """Of one call of the force. Over so short a step, a second difference holds nothing else."""
    state, bends = point.state, []
    share = _PROBE_IN_EPSILONS * torch.finfo(state.dtype).eps
    for seed in range(math.ceil(_PROBED_NUMBERS / max(state[:1].numel(), 1))):
        step = share * state * probe(state, seed)
        bend = point.force_at(state + 2 * step) - 2 * point.force_at(state + step) + point.value
        bends.append(point.grouped(bend))
    return sizes(torch.stack(bends, 1)) / math.sqrt((1 + 2**2 + 1) * len(bends))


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
