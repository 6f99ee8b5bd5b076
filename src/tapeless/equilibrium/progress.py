"""A solve under way: where each part of the state stands, and which parts still move.

What is one number to a group is kept in NumPy. Each step must ask the device whether to go on
anyway, and dozens of tiny torch calls would cost as much as a small force.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tapeless import dry_run
from tapeless.equilibrium.report import Solution, SolveReport, Status
from tapeless.equilibrium.samples import as_real, sizes

DIVERGED_GROWTH = 1e6
_LEAST_ALLOWED_GROWTH = 30
# Beyond these powers of two, squares would leave float32's range on the way to the root.
_ORDINARY_EXPONENT = 30
_LEADING_DIMENSIONS = {"batch": 0, "sample": 1, "token": 2}

Array = NDArray[Any]
Grouping = Literal["sample", "token", "batch"]


@dataclass(frozen=True)
class Problem:
    force: Callable[[Tensor], Tensor]
    start: Tensor
    step: float = 1.0
    """The plain step that suits the force."""
    grouping: Grouping = "sample"
    """What is steered and judged as one. By token, no result depends on a later token."""
    drive: Tensor | None = None
    """The force at the start. If given, residuals are relative to it rather than to the state."""
    floor: Tensor | None = None
    """For each group, the residual that rounding allows. It counts as converged."""
    watch: Callable[[int, Tensor], None] | None = None
    """Gets the number of each step and the state after it."""
    force_of_some: Callable[[Tensor, Tensor], Tensor] | None = None
    """Takes some samples' states and their indices, so that those at rest cost nothing."""


class Progress:
    """States and forces are real ``(groups, features)`` here, in float32 or wider."""

    def __init__(self, problem: Problem, tol: float) -> None:
        self.problem = problem
        start = problem.start
        self._groups = math.prod(start.shape[: _LEADING_DIMENSIONS[problem.grouping]])
        self.tokens = start.shape[1] if problem.grouping == "token" else 1
        self._units: Tensor | None = None
        self.state = self._flatten(start)
        self.force = self._flatten(problem.force(start) if problem.drive is None else problem.drive)
        self.first_size = self._choose_units()
        self.tol = np.full(self._groups, float(tol))
        if problem.floor is not None and tol and not dry_run.state.is_active:
            self.tol = np.fmax(to_host(problem.floor), self.tol)
        self.least_scale = self.most_scale = self.first_size
        if problem.drive is None:
            # A root at zero needs a least scale, and a runaway state must not hide its force.
            growth = max(_LEAST_ALLOWED_GROWTH, tol**-0.5) if tol else math.inf
            self.least_scale = self.first_size * torch.finfo(self.state.dtype).eps
            self.most_scale = self.first_size * growth
        self._non_finite = ~np.isfinite(self.first_size)
        self.dead = self._non_finite.copy()
        self._steps = np.zeros(self._groups, np.int64)
        self._taken = 0
        self.best_state = self.state
        self.best_size = np.full(self._groups, math.inf)
        self.judge()

    def advance(self, proposal: Tensor) -> None:
        """``proposal`` must leave the groups that are not moving where they are."""
        self.state = proposal
        self._steps += self.moving
        self._taken += 1
        state = self._unflatten(self.state)
        self.force = self._flatten(self._force_at(state))
        if self.problem.watch is not None:
            self.problem.watch(self._taken, state)

    def judge(self) -> None:
        """No verdict is final: a group that others push off its root moves again."""
        self.size = lengths(self.force)
        scale = np.fmin(np.maximum(lengths(self.state), self.least_scale), self.most_scale)
        self.residual = np.where(self.size == 0, 0, self.size / scale)
        self.met = self.residual <= self.tol
        resting = self.met | self.dead
        if self.problem.grouping == "token":
            resting = np.logical_and.accumulate(self._by_token(resting), 1).ravel()
        self.moving = ~(resting | self.dead)
        self.at_best = self.size <= self.best_size
        self.best_size = np.fmin(self.size, self.best_size)
        self.best_state = choose(self.at_best, self.state, self.best_state)

    def has_exploded(self) -> Array:
        exploded: Array = self.moving & ~(self.size <= DIVERGED_GROWTH * self.first_size)
        return exploded

    def abandon(self, groups: Array) -> None:
        self.dead |= groups
        self.moving &= ~groups
        self.state = choose(groups, self.best_state, self.state)

    def finish(self, *, rewind: bool) -> Solution:
        """``rewind`` gives each unconverged group its state of least force, not its last."""
        if dry_run.state.is_active:
            self.met[:] = True
        rewound = (self.dead | (~self.met & ~self.at_best & rewind)) & ~self._non_finite
        if rewound.any():
            self.state = choose(rewound, self.best_state, self.state)
            self.force = self._flatten(self.problem.force(self._unflatten(self.state)))
            self.judge()
        status = np.where(self.met, Status.CONVERGED, Status.MAX_STEPS)
        status[self.dead] = Status.DIVERGED
        status[self._non_finite] = Status.NON_FINITE
        state = choose(self._non_finite, torch.full_like(self.state, math.nan), self.state)
        report = SolveReport(
            self._by_sample(self.residual, state.dtype),
            self._by_sample(self._steps, torch.int64),
            self._by_sample(status, torch.int64),
        )
        return Solution(self._unflatten(state), report)

    def _force_at(self, state: Tensor) -> Tensor:
        if self.problem.force_of_some is None or self.moving.all():
            return self.problem.force(state)
        rows = torch.from_numpy(np.flatnonzero(self.moving)).to(state.device)
        moved = self.problem.force_of_some(state.index_select(0, rows), rows)
        return self._unflatten(self.force).index_copy(0, rows, moved)

    def _choose_units(self) -> Array:
        """Rescale any group of extreme size, exactly. Returns the sizes in those units."""
        size = to_host(torch.maximum(sizes(self.force), sizes(self.state)))
        exponents = np.frexp(size)[1].clip(-120, 120)
        units = np.ldexp(1.0, np.where(abs(exponents) > _ORDINARY_EXPONENT, exponents, 0))
        if (units != 1).any():
            self._units = to_device(units, self.state)[:, None]
            self.state, self.force = self.state / self._units, self.force / self._units
        scaled: Array = size / units
        return scaled

    def _by_token(self, values: Array) -> Array:
        return values.reshape(self.problem.start.shape[:2])

    def _by_sample(self, values: Array, dtype: torch.dtype) -> Tensor:
        if self.problem.grouping == "token":
            values = self._by_token(values).max(1)
        values = np.broadcast_to(values, len(self.problem.start))
        return torch.tensor(values, dtype=dtype, device=self.state.device)

    def _flatten(self, tensor: Tensor) -> Tensor:
        real = as_real(tensor)
        flat = real.reshape(self._groups, real.numel() // max(self._groups, 1))
        if flat.itemsize < 4:
            flat = flat.float()
        return flat if self._units is None else flat / self._units

    def _unflatten(self, flat: Tensor) -> Tensor:
        start = self.problem.start
        if self._units is not None:
            flat = flat * self._units
        if start.is_complex():
            return torch.view_as_complex(flat.contiguous().view(*start.shape, 2))
        return flat.reshape(start.shape).to(start.dtype)


def choose(groups: Array, these: Tensor, others: Tensor) -> Tensor:
    if groups.all():
        return these
    if not groups.any():
        return others
    rows = torch.from_numpy(np.flatnonzero(~groups)).to(these.device)
    return these.index_copy(0, rows, others.index_select(0, rows))


def lengths(flat: Tensor) -> Array:
    return to_host(torch.linalg.vector_norm(flat, dim=1))


def to_host(values: Tensor) -> Array:
    if dry_run.state.is_active:
        return np.ones(values.shape)
    return values.numpy(force=True).astype(np.float64)


def to_device(values: Array, like: Tensor) -> Tensor:
    return torch.from_numpy(values).to(like)
