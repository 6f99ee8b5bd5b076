"""The models that ``tapeless train`` offers, and how each is best trained."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from tapeless.equilibrium import Anderson, SlowestMode
from tapeless.models import EquilibriumTransformer, ReversibleTransformer
from tapeless.models.language import LanguageModel
from tapeless.training.ordinary import OrdinaryTransformer
from tapeless.training.settings import GRADIENTS, STRATEGIES, VOCABULARY, Settings

# A batch's own noise is far above what this leaves.
FREE_SOLVER = Anderson(tol=1e-2, max_steps=200)
VALIDATION_SOLVER = Anderson(tol=1e-3)
# Training would take hundreds of steps to raise it this far.
_SHARPNESS = 2.0


@dataclass(frozen=True)
class Recipe:
    build: Callable[[Settings], LanguageModel]
    units: Callable[[Any], Sequence[nn.Module]]
    """The parts of a built model that FSDP2 gathers one at a time."""
    momentum: float = 0.9
    embedding_gain: float = 1.0
    """Embeddings that start at unit size need a higher learning rate than the matrices."""
    averages: bool = False
    """Whether the result is a running mean of the weights. That gains what a learning rate falling
    to zero would, and a run can still be extended."""


def _reversible(settings: Settings) -> LanguageModel:
    memory = STRATEGIES[settings.memory]
    return ReversibleTransformer(*_sizes(settings), settings.depth, memory=memory)


def _equilibrium(settings: Settings) -> LanguageModel:
    gradient = GRADIENTS[settings.gradient]
    model = EquilibriumTransformer(
        *_sizes(settings), solver=FREE_SOLVER, gradient=gradient, on_failure="status"
    )
    model.penalties = (SlowestMode(limit=settings.mode_limit),)
    nn.init.constant_(model.block.sharpness, _SHARPNESS)
    return model


def _ordinary(settings: Settings) -> LanguageModel:
    return OrdinaryTransformer(*_sizes(settings), settings.depth)


def _sizes(settings: Settings) -> tuple[int, int, int, int]:
    return VOCABULARY, settings.width, settings.heads, settings.context


RECIPES = {
    "reversible": Recipe(_reversible, lambda model: model.stack.blocks),
    # The solvers' steps differ between processes, so no step may wait for a shard.
    "equilibrium": Recipe(
        _equilibrium, lambda model: (), momentum=0.8, embedding_gain=3, averages=True
    ),
    "ordinary": Recipe(
        _ordinary, lambda model: model.branches, momentum=0.8, embedding_gain=3, averages=True
    ),
}
