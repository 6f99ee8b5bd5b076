"""A solve under way: where each part of the state stands, and which parts still move."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tapeless.equilibrium.report import Solution, SolveReport, Status
from tapeless.equilibrium.samples import as_real, ratio, sizes, spread

_DIVERGED_GROWTH = 1e6
_LEAST_ALLOWED_GROWTH = 30

Grouping = Literal["sample", "token", "batch"]


@dataclass(frozen=True)
class Problem:
    force: Callable[[Tensor], Tensor]
    start: Tensor
    step: float = 1.0
    """The longest plain step that suits the force."""
    grouping: Grouping = "sample"
    """What is steered and judged as one. By token, no result depends on a later token."""
    drive: Tensor | None = None
    """The force at the start. If given, residuals are relative to it rather than to the state."""
    floor: Tensor | None = None
    """For each group, the residual that rounding allows. It counts as converged."""
    watch: Callable[[int, Tensor], None] | None = None
    """Gets the number of each step and the state after it."""


class Progress:
    """States and forces are real ``(groups, features)`` here, in float32 or wider."""

    def __init__(self, problem: Problem, tol: float) -> None:
        self.problem = problem
        start = problem.start
        self._groups = math.prod(
            start.shape[: {"batch": 0, "sample": 1, "token": 2}[problem.grouping]]
        )
        self.state = self._flatten(start)
        self.force = self._flatten(problem.force(start) if problem.drive is None else problem.drive)
        self.first_size = torch.maximum(sizes(self.force), sizes(self.state))
        self._tol: Tensor | float = tol
        if problem.floor is not None and tol:
            self._tol = problem.floor.clamp(min=tol)
        # A root at zero needs a least scale, and a state that runs away must not hide its force.
        growth = max(_LEAST_ALLOWED_GROWTH, tol**-0.5) if tol else math.inf
        self._scales = (
            self.first_size * torch.finfo(self.state.dtype).eps,
            self.first_size * growth,
        )
        self._non_finite = ~self.first_size.isfinite()
        self.dead = self._non_finite
        self.steps = torch.zeros_like(self.dead, dtype=torch.int64)
        self._taken = 0
        self.best_state = self.state
        self.best_size = torch.full_like(self.first_size, math.inf)
        self.judge()

    def advance(self, proposal: Tensor) -> None:
        self.state = torch.where(self.moving[:, None], proposal, self.state)
        self.steps += self.moving
        self._taken += 1
        state = self._unflatten(self.state)
        self.force = self._flatten(self.problem.force(state))
        if self.problem.watch is not None:
            self.problem.watch(self._taken, state)

    def judge(self) -> None:
        """No verdict is final: a group that others push off its root moves again."""
        self.size = sizes(self.force)
        scale = self.first_size
        if self.problem.drive is None:
            scale = sizes(self.state).clamp_(*self._scales)
        self.residual = ratio(self.size, scale)
        self.met = self.residual <= self._tol
        resting = self.met | self.dead
        if self.problem.grouping == "token":
            resting = resting.view(self.problem.start.shape[:2]).cummin(1).values.flatten()
        self.moving = ~(resting | self.dead)
        self.improved = self.size < self.best_size
        self.best_size = torch.where(self.improved, self.size, self.best_size)
        self.best_state = torch.where(self.improved[:, None], self.state, self.best_state)

    def has_exploded(self) -> Tensor:
        return self.moving & ~(self.size <= _DIVERGED_GROWTH * self.first_size)

    def abandon(self, groups: Tensor) -> None:
        self.dead = self.dead | groups
        self.moving = self.moving & ~groups
        self.state = torch.where(groups[:, None], self.best_state, self.state)

    def finish(self, *, at_best: bool) -> Solution:
        """``at_best`` gives each unconverged group its state of least force, not its last."""
        rewound = (self.dead | (~self.met & ~self.improved & at_best)) & ~self._non_finite
        if rewound.any():
            self.state = torch.where(rewound[:, None], self.best_state, self.state)
            self.force = self._flatten(self.problem.force(self._unflatten(self.state)))
            self.judge()
        status = torch.where(self.met, Status.CONVERGED, Status.MAX_STEPS)
        status.masked_fill_(self.dead, Status.DIVERGED)
        status.masked_fill_(self._non_finite, Status.NON_FINITE)
        state = self.state.masked_fill(spread(self._non_finite, self.state), math.nan)
        figures = (self.residual.to(state.dtype), self.steps, status)
        return Solution(self._unflatten(state), SolveReport(*map(self._by_sample, figures)))

    def _by_sample(self, values: Tensor) -> Tensor:
        samples = len(self.problem.start)
        if self.problem.grouping == "token":
            return values.view(self.problem.start.shape[:2]).amax(1)
        return values.expand(samples).contiguous()

    def _flatten(self, tensor: Tensor) -> Tensor:
        real = as_real(tensor)
        real = real.to(torch.promote_types(real.dtype, torch.float32))
        return real.reshape(self._groups, real.numel() // max(self._groups, 1))

    def _unflatten(self, flat: Tensor) -> Tensor:
        start = self.problem.start
        if start.is_complex():
            return torch.view_as_complex(flat.view(*start.shape, 2))
        return flat.view(start.shape).to(start.dtype)
