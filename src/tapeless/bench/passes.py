"""A trial of forward and backward that also times the two apart."""

import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tapeless.bench.schema import Trial
from tapeless.measure.timing import now


def both_passes(
    forward: Callable[[], Tensor], leaves: Sequence[Tensor], gradient: Tensor, comparable: bool
) -> Trial:
    """Its results are the output and the leaves' gradients, with complex ones as pairs of reals."""
    shares: list[float] = []
    device = gradient.device

    def step() -> list[Tensor]:
        start = now(device)
        y = forward()
        middle = now(device)
        gradients = torch.autograd.grad(y, leaves, gradient)
        shares.append((middle - start) / (now(device) - start))
        return [torch.view_as_real(each) if each.is_complex() else each for each in (y, *gradients)]

    def forward_share() -> float:
        # Left out: the steps that compile, measure the peak and count what is saved.
        return statistics.median(shares[4:])

    step()
    return Trial(step, comparable=comparable, forward_share=forward_share)
