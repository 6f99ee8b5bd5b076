"""Finding the state at which a force vanishes."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch

from tapeless import dry_run
from tapeless.backends import selection
from tapeless.equilibrium.mixing import Mixer
from tapeless.equilibrium.native import NativeMixer
from tapeless.equilibrium.progress import Problem, Progress, choose
from tapeless.equilibrium.report import Solution
from tapeless.ops.routing import is_traced
from tapeless.options import at_least, positive, require_magnitude

_DEFAULT_TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 1e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
}
# Memory has stopped growing by then.
_DRY_STEPS = 6


class Solver:
    """What ``solver=`` takes."""

    tol: float | None
    max_steps: int

    def solve(self, problem: Problem) -> Solution:
        # Samples that are not finite are expected, and get a status.
        with np.errstate(all="ignore"):
            return self._iterate(Progress(problem, self.tolerance(problem.start.dtype)))

    def _iterate(self, progress: Progress) -> Solution:
        raise NotImplementedError

    def _step_limit(self) -> int:
        return min(self.max_steps, _DRY_STEPS) if dry_run.state.is_active else self.max_steps

    def tolerance(self, dtype: torch.dtype) -> float:
        return _DEFAULT_TOLERANCES[dtype.to_real()] if self.tol is None else self.tol

    def _require_limits(self) -> None:
        if self.tol is not None:
            require_magnitude("tol", self.tol, may_be_zero=True)
        positive("max_steps", self.max_steps)


@dataclass(frozen=True)
class Euler(Solver):
    """Follow the flow: ``z += step * force(z)``. Slow, but it settles only on stable roots.

    A sample stops once its residual is at most ``tol``, which by default is 1e-4 in float32 and
    1e-10 in float64. That is tested after ``min_steps``, and then every ``check_every`` steps.
    """

    step: float = 0.1
    _: KW_ONLY
    tol: float | None = None
    max_steps: int = 2000
    min_steps: int = 0
    check_every: int = 1

    def __post_init__(self) -> None:
        require_magnitude("step", self.step)
        self._require_limits()
        positive("check_every", self.check_every)
        if at_least(0, "min_steps", self.min_steps) > self.max_steps:
            raise ValueError(
                f"min_steps ({self.min_steps}) must not exceed max_steps ({self.max_steps})."
            )

    def _iterate(self, progress: Progress) -> Solution:
        if self.min_steps:
            progress.moving = ~progress.dead
        left, count = self._step_limit(), self.min_steps or self.check_every
        while left and progress.moving.any():
            for _ in range(min(count, left)):
                target = torch.add(progress.state, progress.force, alpha=self.step)
                progress.advance(choose(progress.moving, target, progress.state))
            left, count = max(left - count, 0), self.check_every
            progress.judge()
            if (exploded := progress.has_exploded()).any():
                progress.abandon(exploded)
        return progress.finish(rewind=False)


@dataclass(frozen=True, kw_only=True)
class Anderson(Solver):
    """Extrapolate from the last ``history`` steps of ``z += step * force(z)``, for each sample.

    A sample stops once its residual is at most ``tol``, which by default is 1e-4 in float32 and
    1e-10 in float64. ``step`` is by default 1, or what a model knows to suit its force. A sample
    that stalls or is thrown back takes plain steps for a while, shorter ones if need be.
    The solver holds about ``2 * history + 7`` copies of the state, however many steps it takes.
    """

    tol: float | None = None
    max_steps: int = 1000
    step: float | None = None
    history: int = 5

    def __post_init__(self) -> None:
        self._require_limits()
        positive("history", self.history)
        if self.step is not None:
            require_magnitude("step", self.step)

    def _iterate(self, progress: Progress) -> Solution:
        is_native = selection.select(progress.state.device) == "native"
        kind = NativeMixer if is_native and not is_traced(progress.state, progress.force) else Mixer
        mixer = kind(progress, self.step or progress.problem.step, self.history)
        for _ in range(self._step_limit()):
            if not progress.moving.any():
                break
            progress.advance(mixer.propose())
            mixer.judge()
        del mixer  # Its history need not be held during the last call of the force.
        return progress.finish(rewind=True)


def require_solver(solver: object) -> None:
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be Anderson() or Euler(), but got {solver!r}.")
