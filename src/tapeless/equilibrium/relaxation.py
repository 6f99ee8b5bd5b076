"""One call of an equilibrium layer: the solve, the link to autograd and the penalties."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tapeless.equilibrium.backward import AtFixedPoint, Backward
from tapeless.equilibrium.coupling import solve_apart_or_together
from tapeless.equilibrium.force import Force
from tapeless.equilibrium.lost import replace_inputs, standing_in
from tapeless.equilibrium.penalties import Findings, Penalty
from tapeless.equilibrium.point import Point, Slope
from tapeless.equilibrium.progress import Problem
from tapeless.equilibrium.report import Solution, SolveReport, Status, require_converged
from tapeless.equilibrium.rules import AdjointRule, GradientRule, Unroll
from tapeless.equilibrium.samples import zeroed
from tapeless.equilibrium.solvers import Euler, Solver
from tapeless.equilibrium.unrolling import unroll
from tapeless.ops.arguments import is_autocasting

_ROUGH_SHARE_OF_STEPS = 4
_UNROLL_ADVICE = "Unroll needs plain Euler steps to reach the root; Implicit does not. "


@dataclass(frozen=True)
class Relaxation:
    force: Force
    solver: Solver
    gradient: GradientRule
    raises: bool
    record: Callable[[str, SolveReport], None]
    """Gets ``"forward"`` or ``"backward"``, and that solve's report."""

    def solve(self, x: Tensor, start: Tensor, *, causal: bool = False) -> Solution:
        """Under autocast the first steps are in half precision, as far as that can get."""
        x, device = x.detach(), start.device.type
        rough = is_autocasting(device) and start.dtype == torch.float32

        def problem(force: Callable[[Tensor, Tensor], Tensor]) -> Problem:
            # A batch that shrinks rounds differently, which would tell a token about later ones.
            shrinks = self.force.traits.takes_any_batch and not causal
            return Problem(
                lambda z: force(z, x),
                start.detach(),
                self.force.traits.step,
                "token" if causal else "sample",
                force_of_some=(lambda z, rows: force(z, x[rows])) if shrinks else None,
            )

        run = Solver.solve if causal or self.force.traits.independent else solve_apart_or_together

        def relax() -> Solution:
            if not rough or self.solver.max_steps < _ROUGH_SHARE_OF_STEPS:
                return run(self.solver, problem(self.force.rehearse))
            problems = problem(self.force.roughly), problem(self.force.rehearse)
            return _refine(run, self.solver, *problems, rough_tol)

        rough_tol = torch.finfo(torch.get_autocast_dtype(device)).eps if rough else 0.0
        solution = self.force.repeatedly(relax)
        self._notify("forward", "equilibrium", "", solution.report, None)
        return solution

    def attach(
        self,
        solution: Solution,
        x: Tensor,
        start: Tensor,
        *,
        slope_at: Callable[[Tensor], Tensor] | None = None,
        penalties: Sequence[Penalty] = (),
    ) -> tuple[Tensor, Tensor]:
        """The fixed point with its gradient, and the sum of the penalties.

        Given ``slope_at``, the gradient of the summed loss at a state, the adjoint is solved for at
        once. Backward uses that for any multiple of the loss, and solves again for anything else.
        """
        lost = solution.report.status >= Status.DIVERGED
        state, start = solution.state, start.detach()
        recording = torch.is_grad_enabled()
        if lost.any():
            state, start = standing_in(state, lost), standing_in(start, lost)
            with self.force.precisely(grad_enabled=recording):
                x = replace_inputs(self.force, state, x, lost)
        with self.force.precisely(grad_enabled=recording):
            # What a user's force leaves behind, such as a feature, depends on the weights through
            # the root too. So the call that counts comes second, on a root that has its gradient.
            is_deferred = recording and self.force.traits.jacobian is None
            value = (self.force.rehearse if is_deferred else self.force.perform)(state, x)
            if not value.requires_grad:
                if is_deferred:
                    self.force.perform(state, x)
                # A start that was already solved must not be returned itself.
                return solution.state.clone(), state.new_zeros(())
            if isinstance(self.gradient, Unroll):
                point, leftover = Point(self.force, state, x.detach()), value.detach()
                output = solution.state + self._unrolled(self.gradient, x, start, state, lost)
            else:
                backward = self._backward(lost, state.dtype)
                point, leftover = backward.point(state, x.detach()), value.detach()
                known: tuple[Tensor, ...] = ()
                if slope_at is not None:
                    with torch.no_grad():
                        slope = zeroed(slope_at(state), lost)
                        known = (slope, backward.adjoint(point, Slope(slope, slope_at)))
                    leftover = slope if point.latest_rest is None else point.latest_rest
                output = AtFixedPoint.apply(value, solution.state, state, point.x, backward, *known)
            if is_deferred:
                last = self.force.perform(state + zeroed(output - output.detach(), lost), x)
                if self.force.has_hooks() and slope_at is None:
                    # One more plain step, of length zero, gives its features the output's gradient.
                    output = output + zeroed(last - last.detach(), lost)
                del last
            # Linked to the graph even where no penalty is at work, so that it has a backward.
            total = value.flatten()[:0].sum()
            found = Findings(point, x, start, leftover)
            for penalty in penalties:
                if penalty.weight:
                    total = total + penalty.weight * penalty(found).to(total.dtype)
        return output, total

    def _backward(self, lost: Tensor, dtype: torch.dtype) -> Backward:
        rule = self.gradient
        assert isinstance(rule, AdjointRule)
        rule.require_supported(dtype)
        notify = functools.partial(self._notify, "backward", rule.name, rule.advice)
        return Backward(self.force, rule, rule.solver or self.solver, lost, notify)

    def _unrolled(
        self, rule: Unroll, x: Tensor, start: Tensor, root: Tensor, lost: Tensor
    ) -> Tensor:
        """Zero, with the gradient of the unrolled state."""
        state, report = unroll(self.force, x, start, root, rule.euler(self.solver))
        self._notify("backward", "unrolled iteration", _UNROLL_ADVICE, report, lost)
        return zeroed(state - state.detach(), lost | (report.status >= Status.DIVERGED))

    def _notify(
        self, when: str, solve: str, advice: str, report: SolveReport, excused: Tensor | None
    ) -> None:
        self.record(when, report)
        if self.raises:
            require_converged(report, solve, advice, excused)


def _refine(
    run: Callable[[Solver, Problem], Solution],
    solver: Solver,
    rough: Problem,
    problem: Problem,
    rough_tol: float,
) -> Solution:
    """Share the solver's steps between the rough force and, from where that ends, the true one."""
    rough_steps = solver.max_steps // _ROUGH_SHARE_OF_STEPS
    tol = solver.tolerance(problem.start.dtype)
    first = _limited(solver, rough_steps, tol and max(tol, rough_tol))
    state, early = run(first, rough)
    # Half precision may overflow where float32 does not.
    start = torch.where(state.isfinite(), state, problem.start)
    second = _limited(solver, solver.max_steps - rough_steps, tol)
    state, late = run(second, dataclasses.replace(problem, start=start))
    return Solution(state, dataclasses.replace(late, steps=early.steps + late.steps))


def _limited(solver: Solver, max_steps: int, tol: float) -> Solver:
    changes = {"max_steps": max_steps, "tol": tol}
    if isinstance(solver, Euler):
        changes["min_steps"] = -(-solver.min_steps * max_steps // solver.max_steps)
    return dataclasses.replace(solver, **changes)  # type: ignore[type-var]
