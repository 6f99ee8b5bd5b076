"""torchdeq on the same force, with the plain step that suits it."""

import importlib.util
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tapeless.models import EquilibriumTransformer

_SOLVERS = {
    "torchdeq Anderson": "anderson",
    "torchdeq Broyden": "broyden",
    "torchdeq plain": "fixed_point_iter",
}


def names() -> list[str]:
    return list(_SOLVERS) if importlib.util.find_spec("torchdeq") else []


def solve(name: str, model: EquilibriumTransformer, x: Tensor, tol: float, steps: int) -> Tensor:
    from torchdeq.solver import get_solver

    # Its residual is that of a step, which is shorter than the force.
    tol *= model.block.plain_step
    solver = get_solver(_SOLVERS[name])
    z: Tensor = solver(_plain_step(model, x), x, max_iter=steps, tol=tol, stop_mode="rel")[0]
    return z


def backward(
    name: str,
    model: EquilibriumTransformer,
    tokens: Tensor,
    targets: Tensor,
    tolerances: tuple[float, float],
    steps: int,
) -> None:
    """By its implicit differentiation. The tolerances are forward's and backward's."""
    from torchdeq import get_deq

    layer = get_deq(
        ift=True,
        f_solver=_SOLVERS[name],
        b_solver=_SOLVERS[name],
        f_tol=tolerances[0] * model.block.plain_step,
        b_tol=tolerances[1],
        f_max_iter=steps,
        b_max_iter=steps,
        f_stop_mode="rel",
        b_stop_mode="rel",
    )
    x = model.embed(tokens)
    states, _ = layer(_plain_step(model, x), x.detach())
    F.cross_entropy(model.head(states[-1]).flatten(0, 1), targets.flatten()).backward()


def _plain_step(model: EquilibriumTransformer, x: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda z: torch.add(z, model.force(z, x), alpha=model.block.plain_step)
