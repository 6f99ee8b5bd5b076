"""The node that turns a fixed point's gradient into the adjoint, for one call of the force."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tapeless import dry_run
from tapeless.eager import never_compiled
from tapeless.equilibrium.force import Force
from tapeless.equilibrium.point import Point, Slope
from tapeless.equilibrium.problem import Array
from tapeless.equilibrium.report import SolveReport, Status
from tapeless.equilibrium.rules import AdjointRule
from tapeless.equilibrium.samples import ratio, scaled, sizes, spread, zeroed
from tapeless.equilibrium.solvers import Solver
from tapeless.errors import ReplayError, TapelessError
from tapeless.ops.routing import is_batched, is_transformed

_ROUNDING_IN_EPSILONS = 100


@dataclass(frozen=True)
class Backward:
    """All that an adjoint needs, apart from the tensors that autograd is to save."""

    force: Force
    rule: AdjointRule
    solver: Solver
    lost: Tensor
    """The samples that forward gave up on. They get no gradient."""
    notify: Callable[[SolveReport, Tensor], None]
    """Gets each report, and the samples whose failure is no fault of the solve."""
    gain: Array | float
    is_twice_differentiable: bool
    is_transposed: bool = False

    def point(self, state: Tensor, x: Tensor) -> Point:
        needs_jvp = self.rule.needs_jvp or self.is_transposed
        return Point(self.force, state, x, needs_jvp, self.gain, self.is_transposed)

    def adjoint(self, point: Point, slope: Slope) -> Tensor:
        value = zeroed(slope.value, self.lost)
        steepness = sizes(point.grouped(value))
        # An overflow must reach the gradients, where a loss scaler looks for it.
        overflowed = ~steepness.isfinite()
        # The adjoint is linear in the slope, which a mean loss or a scaler may give any size.
        units = torch.ones_like(steepness)
        if slope.at is None:
            units = steepness.masked_fill(overflowed | (steepness == 0), 1)
        value = scaled(zeroed(value, overflowed), 1 / units)
        adjoint, report = self.rule.adjoint(point, Slope(value, slope.at), self.solver)
        adjoint = zeroed(scaled(adjoint, units), self.lost | (report.status == Status.NON_FINITE))
        report.status.masked_fill_(overflowed, Status.NON_FINITE)
        report.residual.masked_fill_(overflowed, math.nan)
        report.error.masked_fill_(overflowed, math.nan)
        self.notify(report, self.lost | overflowed)
        return adjoint.masked_fill(spread(overflowed, adjoint), math.nan)


class AtFixedPoint(torch.autograd.Function):
    """Returns ``output``, and sends the adjoint of its gradient into ``value``, the force there.

    ``known`` is a slope and its adjoint, if forward has solved for one.
    """

    @staticmethod
    def forward(
        ctx: Any,
        value: Tensor,
        output: Tensor,
        state: Tensor,
        x: Tensor,
        backward: Backward,
        *known: Tensor,
    ) -> Tensor:
        ctx.backward_plan = backward
        ctx.save_for_backward(value, state, x, *known)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = [each.detach() for each in ctx.saved_tensors]
        return adjoint_of(gradient, ctx.backward_plan, *saved), *[None] * (len(saved) + 1)


def adjoint_of(gradient: Tensor, backward: Backward, *saved: Tensor) -> Tensor:
    """In backward. ``saved`` is the force's value, the state, ``x`` and what is ``known``."""
    name = type(backward.rule).__name__
    if is_batched(gradient) or is_transformed():
        raise TapelessError(
            f"{name} solves for one gradient at a time, so it does not support batched gradients. "
            "Use gradient=Unroll() for those."
        )
    if not torch.is_grad_enabled():
        return _adjoint(backward, gradient, *saved)
    if not backward.is_twice_differentiable:
        raise TapelessError(
            f"{name} does not support create_graph here. Use gradient=Implicit(), and call a model "
            "with attention under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        )
    adjoint: Tensor = _DifferentiableAdjoint.apply(gradient, backward, *saved)
    return adjoint


class _DifferentiableAdjoint(torch.autograd.Function):
    """Linear in the gradient. The Jacobian counts as a constant: see second_order.py."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, backward: Backward, *saved: Tensor) -> Tensor:
        ctx.backward_plan, ctx.inputs = replace(backward, is_transposed=True), len(saved)
        ctx.save_for_backward(*saved[:3])
        return _adjoint(backward, gradient, *saved)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise TapelessError(
                "Implicit gives first and second derivatives, so the second cannot have "
                "create_graph=True. Use vhp in place of hvp, or gradient=Unroll() for higher ones."
            )
        adjoint = adjoint_of(gradient, ctx.backward_plan, *ctx.saved_tensors)
        return adjoint, *[None] * (ctx.inputs + 1)


@never_compiled
def _adjoint(
    backward: Backward, gradient: Tensor, value: Tensor, state: Tensor, x: Tensor, *known: Tensor
) -> Tensor:
    if known and (multiple := _multiple(zeroed(gradient, backward.lost), known[0])) is not None:
        return scaled(known[1], multiple)
    # A report that was left on the layer meanwhile would be undone with the force's own changes.
    reports: list[tuple[SolveReport, Tensor]] = []
    quiet = replace(backward, notify=lambda *report: reports.append(report))

    def solve() -> Tensor:
        point = backward.point(state, x)
        # Fused and compiled kernels round otherwise than those of a rehearsal.
        rounding = _ROUNDING_IN_EPSILONS * torch.finfo(state.dtype).eps
        slack = max(backward.solver.tolerance(state.dtype), rounding)
        if dry_run.ever(sizes(point.value - value) > slack * (sizes(state) + sizes(value))):
            raise ReplayError(
                "The force gave another result in backward than in forward, so the fixed point's "
                "gradient would be wrong. It reads something that has changed, such as a private "
                "random generator, from outside its modules and arguments. Keep it in one of them."
            )
        return quiet.adjoint(point, Slope(gradient))

    adjoint = backward.force.resume(solve)
    for report in reports:
        backward.notify(*report)
    return adjoint


def _multiple(gradient: Tensor, slope: Tensor) -> Tensor | None:
    """For each sample, what ``gradient`` is of ``slope``; None if it is not a multiple of it."""
    wide = sizes(slope)
    factors = ratio((gradient * slope).flatten(1).sum(1, dtype=wide.dtype), wide.square())
    rest = sizes(gradient - scaled(slope, factors))
    allowed = min(_ROUNDING_IN_EPSILONS * torch.finfo(slope.dtype).eps, 1e-2) * sizes(gradient)
    return None if dry_run.ever(~(rest <= allowed)) else factors
