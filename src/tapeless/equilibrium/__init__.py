"""Solvers, gradient rules and stability penalties for models that relax to a fixed point."""

from tapeless.equilibrium.penalties import Hutchinson, Residual, SlowestMode
from tapeless.equilibrium.propagation import Propagation
from tapeless.equilibrium.report import SolveReport, Status
from tapeless.equilibrium.rules import Implicit, Truncated, Unroll
from tapeless.equilibrium.solvers import Anderson, Euler

__all__ = [
    "Anderson",
    "Euler",
    "Hutchinson",
    "Implicit",
    "Propagation",
    "Residual",
    "SlowestMode",
    "SolveReport",
    "Status",
    "Truncated",
    "Unroll",
]
