"""A trial of forward and backward that also times the two apart."""

import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tapeless.bench.schema import Trial


def both_passes(
    forward: Callable[[], Tensor], leaves: Sequence[Tensor], gradient: Tensor, comparable: bool
) -> Trial:
    """Its results are the output and the leaves' gradients, with complex ones as pairs of reals."""
    # This clock waits for the accelerator. Its package is slow to import.
    from torch.utils.benchmark.utils.timer import timer

    shares: list[float] = []

    def step() -> list[Tensor]:
        start = timer()
        y = forward()
        middle = timer()
        gradients = torch.autograd.grad(y, leaves, gradient)
        shares.append((middle - start) / (timer() - start))
        return [torch.view_as_real(each) if each.is_complex() else each for each in (y, *gradients)]

    def forward_share() -> float:
        # Left out: the steps that compile, measure the peak and count what is saved.
        return statistics.median(shares[3:])

    step()
    return Trial(step, comparable=comparable, forward_share=forward_share)
