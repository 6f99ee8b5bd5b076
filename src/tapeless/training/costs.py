"""The trained model's memory and step time beside plain autograd's."""

import functools
from dataclasses import dataclass

import psutil
import torch

from tapeless.measure.allocations import peak_bytes
from tapeless.measure.timing import time_interleaved, time_once
from tapeless.strategies import Store, Strategy
from tapeless.training.trainer import Trainer

_TIMING_SECONDS = 1.0
# Float32 activations that a stored pair keeps, in units of one stream.
_STREAMS_STORED_PER_PAIR = 16


@dataclass(frozen=True)
class Cost:
    """Of one forward and backward pass, above the weights, gradients and optimizer state."""

    peak_bytes: int
    step_seconds: float


def measure_costs(trainer: Trainer) -> tuple[Cost, Cost | None]:
    """This model's cost and plain autograd's, which is None if it would not fit in memory."""
    stack, batch = trainer.model.stack, trainer.corpus.batch(0)
    own = stack.memory

    def step(strategy: Strategy) -> None:
        stack.memory = strategy
        try:
            trainer.loss(*batch).backward()
        finally:
            stack.memory = own

    steps = {"own": functools.partial(step, own)}
    if own != Store() and _storing_fits(trainer):
        steps["plain"] = functools.partial(step, Store())
    peaks = {name: peak_bytes(each) for name, each in steps.items()}
    rounds = max(1, min(15, int(_TIMING_SECONDS / time_once(steps["own"]))))
    timings = time_interleaved(steps, rounds)
    costs = {name: Cost(peaks[name], timings[name].median) for name in steps}
    return costs["own"], costs.get("own" if own == Store() else "plain")


def _storing_fits(trainer: Trainer) -> bool:
    settings = trainer.settings
    stream_bytes = 4 * settings.batch * settings.context * settings.width
    free = psutil.virtual_memory().available
    if trainer.device.type == "cuda":
        free = torch.cuda.mem_get_info(trainer.device)[0]
    return _STREAMS_STORED_PER_PAIR * settings.depth * stream_bytes < free / 2
