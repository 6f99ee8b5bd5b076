"""A fixed point, as gradient rules and penalties see it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tapeless.equilibrium.coupling import couples_samples
from tapeless.equilibrium.force import Force
from tapeless.equilibrium.jacobian import Jacobian
from tapeless.equilibrium.progress import Grouping


@dataclass
class Point:
    force: Force
    state: Tensor
    x: Tensor
    needs_jvp: bool = False
    latest_rest: Tensor | None = None

    def force_at(self, state: Tensor) -> Tensor:
        return self.force.rehearse(state, self.x)

    def jacobian_at(self, state: Tensor) -> Jacobian:
        return self.force.linearise(state, self.x, twice=self.needs_jvp)

    def rest(self, adjoint: Tensor, slope: Tensor) -> Tensor:
        """``J^T adjoint + slope``, which is zero for the right adjoint."""
        self.latest_rest = self.jacobian.vjp(adjoint) + slope
        return self.latest_rest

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
        if self.force.traits.independent or not couples_samples(self.jacobian, self.state):
            return "sample"
        return "batch"

    def grouped(self, batch: Tensor) -> Tensor:
        return batch if self.grouping == "sample" else batch[None]


@dataclass(frozen=True)
class Slope:
    """The loss's gradient with respect to the state."""

    value: Tensor
    """At the fixed point."""
    at: Callable[[Tensor], Tensor] | None = None
    """At other states, complex ones too. Backward alone cannot know it."""
