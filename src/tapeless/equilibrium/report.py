"""What became of each sample of a solve."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tapeless import dry_run
from tapeless.errors import ConvergenceError


class Status(enum.IntEnum):
    CONVERGED = 0
    MAX_STEPS = 1
    """The steps ran out above the tolerance."""
    DIVERGED = 2
    """The force grew a millionfold, or stopped being finite."""
    NON_FINITE = 3
    """The force was NaN or infinite from the start."""
    BIASED = 4
    """The nudged phases converged, but to an estimate that is far from the gradient."""


@dataclass(frozen=True, eq=False)
class SolveReport:
    """Three tensors, with an entry for each sample."""

    residual: Tensor
    """``|force| / |z|`` in forward. In backward, the force is relative to the loss's gradient."""
    steps: Tensor
    """How often the sample was moved. Each move costs one evaluation of the force."""
    status: Tensor
    """Integers that compare with ``Status``."""

    @property
    def converged(self) -> Tensor:
        return self.status == Status.CONVERGED

    def __str__(self) -> str:
        if not len(self.status):
            return "no samples"
        return (
            f"{int(self.converged.sum())} of {len(self.status)} samples converged; largest "
            f"residual {float(self.residual.max()):.1e}, most steps {int(self.steps.max())}"
        )


class Solution(NamedTuple):
    state: Tensor
    report: SolveReport


_CAUSES = {
    Status.MAX_STEPS: (
        "ran out of steps",
        "Raise the solver's max_steps or tol, or make the force more contractive",
    ),
    Status.DIVERGED: (
        "diverged",
        "Lower the solver's step, or make the force more contractive",
    ),
    Status.NON_FINITE: (
        "met a NaN or an infinity at once",
        "Check the input and the weights, and that the force is defined at the start",
    ),
    Status.BIASED: (
        "settled on a wrong gradient",
        "Change the nudge, or use gradient=Implicit()",
    ),
}


def require_converged(report: SolveReport, solve: str, advice: str, excused: Tensor | None) -> None:
    failed = ~report.converged if excused is None else ~(report.converged | excused)
    if not dry_run.ever(failed):
        return
    worst = int(report.residual.nan_to_num(float("inf")).masked_fill(~failed, -1).argmax())
    cause, remedy = _CAUSES[Status(int(report.status[worst]))]
    raise ConvergenceError(
        f"The {solve} did not converge for {int(failed.sum())} of {len(failed)} samples. Sample "
        f"{worst} {cause}, with a residual of {float(report.residual[worst]):.1e} after "
        f"{int(report.steps[worst])} steps. {remedy}. {advice}To get a status instead of this "
        'error, pass on_failure="status".'
    )
