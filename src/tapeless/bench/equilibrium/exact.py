"""The exact gradient, and how near a step's comes to it."""

import copy
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tapeless.checking.gradients import relative_error
from tapeless.errors import ConvergenceError
from tapeless.models import EquilibriumTransformer

_STEP = 0.25
_RESIDUAL = 1e-13
_MAX_STEPS = 5000


def exact_gradient(model: EquilibriumTransformer, tokens: Tensor, targets: Tensor) -> Tensor:
    """Float64 backpropagation through Euler steps, taken until nothing moves."""
    model = copy.deepcopy(model).double()
    z = x = model.embed(tokens)
    for _ in range(_MAX_STEPS):
        force = checkpoint(model.force, z, x, use_reentrant=False)
        z = z + _STEP * force
        if (residual := float(force.detach().norm() / z.detach().norm())) < _RESIDUAL:
            loss = F.cross_entropy(model.head(z).flatten(0, 1), targets.flatten())
            return gradient_of(model, loss.backward)
    raise ConvergenceError(
        f"The reference's residual is still {residual:.1e} after {_MAX_STEPS} steps, so these "
        "weights have no exact gradient. Train them for another number of --steps."
    )


def gradient_of(model: nn.Module, step: Callable[[], object]) -> Tensor:
    """What ``step`` leaves in ``.grad``, as one vector."""
    model.zero_grad()
    step()
    gradients = [weight.grad for weight in model.parameters()]
    flat = torch.cat([each.flatten() for each in gradients if each is not None])
    model.zero_grad()
    return flat


def compare(found: Tensor, exact: Tensor) -> dict[str, float]:
    cosine = float(F.cosine_similarity(found.double(), exact, dim=0, eps=0))
    if not math.isfinite(cosine):
        raise FloatingPointError("the gradient is zero or not finite")
    return {"cosine": cosine, "gradient_error": relative_error([found], [exact])}
