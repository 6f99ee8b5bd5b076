"""The trained model's memory and step time beside plain autograd's."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tapeless.backends.environment import free_bytes
from tapeless.measure.profile import footprint_of
from tapeless.measure.timing import time_interleaved, time_once
from tapeless.models import EquilibriumTransformer, ModelOutput, ReversibleTransformer, language
from tapeless.strategies import Store
from tapeless.training.recipes import FREE_SOLVER
from tapeless.training.shortage import Shortage, needing_memory
from tapeless.training.trainer import Trainer

_TIMING_SECONDS = 1.0
# Float32 activations that a stored pair keeps, in units of one stream.
_STREAMS_STORED_PER_PAIR = 16

_Batch = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Cost:
    """Of one forward and backward pass, above the weights, gradients and optimizer state.

    Of several processes, it is the leader's, on its share of a batch.
    """

    peak_bytes: int
    activation_bytes: int
    """The part of the peak that is activations."""
    step_seconds: float


def measure_costs(trainer: Trainer) -> tuple[Cost, Cost | None]:
    """This model's cost and plain autograd's, which is None if it would not fit in memory."""
    model, is_plain = trainer.model, False
    batch = trainer.own_batch(0)
    steps: dict[str, Callable[[], None]] = {"own": functools.partial(_own_step, trainer, batch)}
    if isinstance(model, EquilibriumTransformer):
        if _storing_fits(trainer, FREE_SOLVER.max_steps):
            steps["plain"] = functools.partial(_unrolled_step, trainer, batch, model)
    elif isinstance(model, ReversibleTransformer) and model.stack.memory != Store():
        if _storing_fits(trainer, trainer.settings.depth):
            steps["plain"] = functools.partial(_stored_step, trainer, batch, model)
    else:
        is_plain = True
    # A process that gave up alone would leave the others waiting.
    if "plain" in steps and not trainer.team.is_launched:
        try:
            with needing_memory("running plain autograd", "The report leaves it out."):
                steps["plain"]()
        except Shortage as shortage:
            warnings.warn(str(shortage), stacklevel=1)
            del steps["plain"]
    memory = {name: footprint_of(each) for name, each in steps.items()}
    rounds = trainer.team.highest(max(1, min(15, int(_TIMING_SECONDS / time_once(steps["own"])))))
    timings = time_interleaved(steps, rounds)
    costs = {
        name: Cost(each.peak_bytes, each.rise.activations, timings[name].median)
        for name, each in memory.items()
    }
    return costs["own"], costs.get("own" if is_plain else "plain")


def _own_step(trainer: Trainer, batch: _Batch) -> None:
    torch.add(*trainer.objective(*batch)).backward()


def _stored_step(trainer: Trainer, batch: _Batch, model: ReversibleTransformer) -> None:
    own, model.stack.memory = model.stack.memory, Store()
    try:
        _own_step(trainer, batch)
    finally:
        model.stack.memory = own


def _unrolled_step(trainer: Trainer, batch: _Batch, model: EquilibriumTransformer) -> None:
    """Backpropagation through the model's plain steps, to the tolerance of its own solver."""

    def forward(tokens: torch.Tensor, targets: torch.Tensor) -> ModelOutput:
        logits = model.head(_unrolled(model, model.embed(tokens)))
        return ModelOutput(logits, language.mean_loss(logits, targets), logits.new_zeros(()))

    # In the model's place, so that other processes share its gradients as they do the model's.
    vars(model)["forward"] = forward
    try:
        _own_step(trainer, batch)
    finally:
        del vars(model)["forward"]


def _unrolled(model: EquilibriumTransformer, x: torch.Tensor) -> torch.Tensor:
    z = x
    for _ in range(FREE_SOLVER.max_steps):
        force = model.force(z, x)
        z = torch.add(z, force, alpha=model.block.plain_step)
        if force.detach().norm() <= FREE_SOLVER.tolerance(z.dtype) * z.detach().norm():
            break
    return z


def _storing_fits(trainer: Trainer, pairs: int) -> bool:
    settings, team = trainer.settings, trainer.team
    stream_bytes = 4 * settings.batch / team.size * settings.context * settings.width
    free = free_bytes(trainer.device) // (team.local_size if trainer.device.type == "cpu" else 1)
    return not team.highest(_STREAMS_STORED_PER_PAIR * pairs * stream_bytes >= free / 2)
