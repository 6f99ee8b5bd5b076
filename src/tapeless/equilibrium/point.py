"""A fixed point, as gradient rules and penalties see it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tapeless.equilibrium.coupling import couples_samples
from tapeless.equilibrium.force import Force
from tapeless.equilibrium.jacobian import Jacobian
from tapeless.equilibrium.problem import Array, Grouping, Problem, to_host
from tapeless.equilibrium.samples import ratio, shared_probe, sizes
from tapeless.equilibrium.stiffness import step_for

# The last samples to converge go on alone. More would cost too much memory for their own Jacobian.
_STRAGGLERS = 0.25

Rows = slice | list[int]
ForceOf = Callable[["Point", Rows], Callable[[Tensor], Tensor]]
"""Gives a problem's force for a point that is those rows of the batch."""


@dataclass
class Point:
    force: Force
    state: Tensor
    x: Tensor
    needs_jvp: bool = False
    gain: Array | float = 0.0
    """For each sample, what forward has learned of it."""
    is_transposed: bool = False
    """Whether adjoints solve with ``J`` and not with ``J^T``, as a second derivative needs."""

    def force_at(self, state: Tensor) -> Tensor:
        return self.force.rehearse(state, self.x)

    def jacobian_at(self, state: Tensor) -> Jacobian:
        return self.force.linearise(state, self.x, twice=self.needs_jvp)

    def rest(self, adjoint: Tensor, slope: Tensor) -> Tensor:
        """``J^T adjoint + slope``, which is zero for the right adjoint."""
        return (self.jacobian.jvp if self.is_transposed else self.jacobian.vjp)(adjoint) + slope

    def linear_problem(
        self, force: Callable[[Tensor], Tensor], drive: Tensor, force_of: ForceOf
    ) -> Problem:
        """One whose force turns as this point's does, and is ``drive`` at zero."""
        gain = self.gain if self.grouping == "sample" else float(np.max(self.gain))
        start = torch.zeros_like(drive)
        problem = Problem(force, start, self.step, self.grouping, drive=drive, gain=gain)
        if not self.force.traits.takes_any_batch:
            return problem

        @functools.lru_cache(maxsize=1)
        def force_of_rows(*rows: int) -> Callable[[Tensor], Tensor]:
            chosen = list(rows)
            return force_of(replace(self, state=self.state[chosen], x=self.x[chosen]), chosen)

        return replace(
            problem,
            force_of_some=lambda state, rows: force_of_rows(*rows.tolist())(state),
            largest_some=_STRAGGLERS,
        )

    @functools.cached_property
    def value(self) -> Tensor:
        """What is left of the force."""
        return self.force_at(self.state)

    @functools.cached_property
    def jacobian(self) -> Jacobian:
        return self.jacobian_at(self.state)

    @functools.cached_property
    def grouping(self) -> Grouping:
        """Samples that pull on each other must share one scale and one solve."""
        if self.force.traits.independent or not couples_samples(self.jacobian, *self._probed):
            return "sample"
        return "batch"

    @functools.cached_property
    def stiffness(self) -> Tensor:
        """For each group, how much the force changes for a unit move in a random direction."""
        direction, pulled = self._probed
        return ratio(sizes(self.grouped(pulled)), sizes(self.grouped(direction)))

    @property
    def step(self) -> Array | float:
        """The plain step that suits the force here."""
        traits = self.force.traits
        return traits.step if traits.independent else step_for(to_host(self.stiffness))

    @functools.cached_property
    def _probed(self) -> tuple[Tensor, Tensor]:
        direction = shared_probe(self.state)
        return direction, self.jacobian.vjp(direction)

    def grouped(self, batch: Tensor) -> Tensor:
        return batch if self.grouping == "sample" else batch[None]


@dataclass(frozen=True)
class Slope:
    """The loss's gradient with respect to the state."""

    value: Tensor
    """At the fixed point."""
    at: Callable[..., Tensor] | None = None
    """At other states, complex ones too, of all or some ``rows``. Backward cannot know it."""

    def of(self, rows: Rows) -> "Slope":
        return Slope(self.value[rows], self.at and functools.partial(self.at, rows=rows))
