"""The machine's limits, as contenders: timed in turn with the others, they see the same load."""

import ctypes
import math

import torch
from torch import Tensor

from tapeless.backends import library
from tapeless.bench.schema import Trial
from tapeless.bench.target import is_building_on_cpu


def can_spin() -> bool:
    return is_building_on_cpu() and isinstance(library.load(), library.Library)


def arithmetic(multiply_adds: int) -> Trial:
    """This many float32 multiply-adds in registers, on every thread: the peak rate."""
    loaded, threads = library.require(), torch.get_num_threads()

    def spin(rounds: int) -> int:
        count: int = loaded.functions.tapeless_spin_multiply_adds(
            loaded.level, ctypes.c_int64(rounds), threads
        )
        return count

    rounds = math.ceil(multiply_adds / spin(1))

    def step() -> list[Tensor]:
        spin(rounds)
        return []

    return Trial(step, comparable=False, has_memory=False)


def bandwidth(moved_bytes: int) -> Trial:
    """Reads half of this and writes the other half, in memory whose pages already exist."""
    source, target = torch.ones(2, -(-moved_bytes // 8))

    def step() -> list[Tensor]:
        target.copy_(source)
        return []

    return Trial(step, comparable=False, has_memory=False)


def traffic(x: Tensor, gradient: Tensor) -> Trial:
    """Moves what a layer must: the input to an output, then it and a gradient to a gradient."""
    x = x.detach()
    return Trial(lambda: [x.neg(), x + gradient], comparable=False, has_memory=False)
