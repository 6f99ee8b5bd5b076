"""The reference for equilibrium layers: follow the force, and take the implicit gradient there."""

from dataclasses import dataclass

from torch import nn

from tapeless.equilibrium import Anderson, Implicit
from tapeless.models import EquilibriumTransformer
from tapeless.nn.equilibrium import Equilibrium, Relaxing

# The distance between gradients of one size whose cosine is 0.999.
_TOLERANCE = 0.045
_REFERENCE_STEPS = 5000


@dataclass(frozen=True, kw_only=True)
class _Reference(Anderson):
    """It extrapolates only to polish the root that the flow has come near."""

    follows_first = True


def prepare(root: nn.Module, *, exact: bool) -> None:
    """Call it where the modules' attributes will be restored."""
    for layer in _layers(root):
        if isinstance(layer, Equilibrium | EquilibriumTransformer):
            # A penalty's own gradient is no estimate, and would only hide the rule's error.
            layer.penalties = ()
        if exact:
            steps = max(layer.solver.max_steps, _REFERENCE_STEPS)
            layer.solver = _Reference(
                max_steps=steps, root="stable" if layer.solver.wants_stable else "any"
            )
            layer.gradient, layer.on_failure = Implicit(), "raise"


def wrong_gradient(root: nn.Module, gradient_error: float) -> str | None:
    if not _layers(root) or gradient_error <= _TOLERANCE:
        return None
    return (
        f"The gradients are off by {gradient_error:.1e} of the exact ones' size. In the "
        "equilibrium layers, lower tol or the nudge, raise max_steps, and keep correct=True; or "
        "use gradient=Implicit()."
    )


def _layers(root: nn.Module) -> list[Relaxing]:
    return [each for each in root.modules() if isinstance(each, Relaxing)]
