"""The reference for equilibrium layers: implicit gradients, solved to the default tolerance."""

import dataclasses

from torch import nn

from tapeless.equilibrium import Implicit
from tapeless.models import EquilibriumTransformer
from tapeless.nn.equilibrium import Relaxing

# The distance between gradients of one size whose cosine is 0.999.
_TOLERANCE = 0.045
_REFERENCE_STEPS = 2000


def prepare(root: nn.Module, *, exact: bool) -> None:
    """Call it where the modules' attributes will be restored."""
    for layer in _layers(root):
        if isinstance(layer, EquilibriumTransformer):
            # A penalty depends on what the rule leaves unsolved, so two rules' cannot be compared.
            layer.penalties = ()
        if exact:
            limits = {"tol": None, "max_steps": max(layer.solver.max_steps, _REFERENCE_STEPS)}
            layer.solver = dataclasses.replace(layer.solver, **limits)  # type: ignore[type-var]
            layer.gradient, layer.on_failure = Implicit(), "raise"


def wrong_gradient(root: nn.Module, gradient_error: float) -> str | None:
    if not _layers(root) or gradient_error <= _TOLERANCE:
        return None
    return (
        f"The gradients are off by {gradient_error:.1e} of the exact ones' size. In the "
        "equilibrium layers, lower tol or the nudge, raise max_steps, and keep correct=True."
    )


def _layers(root: nn.Module) -> list[Relaxing]:
    return [each for each in root.modules() if isinstance(each, Relaxing)]
