"""A trial of forward and backward that also times the two apart."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tapeless.bench.schema import Trial


def both_passes(
    forward: Callable[[], Tensor], leaves: Sequence[Tensor], gradient: Tensor, comparable: bool
) -> Trial:
    """Its results are the output and the leaves' gradients, with complex ones as pairs of reals."""
    seconds: list[tuple[float, float]] = []

    def step() -> list[Tensor]:
        start = time.perf_counter()
        y = forward()
        middle = time.perf_counter()
        gradients = torch.autograd.grad(y, leaves, gradient)
        seconds.append((middle - start, time.perf_counter() - middle))
        return [torch.view_as_real(each) if each.is_complex() else each for each in (y, *gradients)]

    def medians() -> dict[str, float]:
        # Left out: the steps that compile, measure the peak and count what is saved.
        forwards, backwards = zip(*seconds[3:], strict=True)
        return {
            "forward_seconds": statistics.median(forwards),
            "backward_seconds": statistics.median(backwards),
        }

    step()
    return Trial(step, comparable=comparable, passes=medians)
