"""One set of weights and one input, which every contender runs."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tapeless.bench.reversible.contenders import BUILDERS, RESIDUAL, STORED, Pairs
from tapeless.bench.schema import Trial
from tapeless.checking.gradients import relative_error


def tolerance(precision: str) -> float:
    """How far the contenders' outputs may differ."""
    return 1e-3 if precision == "float32" else 0.1


@dataclass
class Workload:
    pairs: Pairs
    x: Tensor
    loss: Callable[[Tensor], Tensor] | None
    """None for the forward pass alone."""
    autocast: bool = False
    exact_in: torch.dtype = torch.float64

    def trial(self, contender: str) -> Trial:
        forward = BUILDERS[contender](self.pairs)
        x = self.x.chunk(2, -1)[0] if contender == RESIDUAL else self.x
        x = x.detach().contiguous().requires_grad_(self.loss is not None)

        def step() -> list[Tensor]:
            with torch.autocast(x.device.type, torch.bfloat16, enabled=self.autocast):
                y = forward(x)
            if self.loss is None:
                return [y]
            loss = self.loss(y)
            loss.backward()
            return [y, loss]

        if self.loss is None:
            return Trial(step, comparable=contender != RESIDUAL)
        # Gradients exist beforehand, as in a training loop, so they are no part of the peak.
        leaves = [x, *_weights(self.pairs)]
        for leaf in leaves:
            leaf.grad = torch.zeros_like(leaf)
        if contender == RESIDUAL:
            return Trial(step, comparable=False)

        def accuracy() -> dict[str, float]:
            found = [leaf.grad for leaf in leaves if leaf.grad is not None]
            return {"gradient_error": relative_error(found, self._exact_gradients)}

        return Trial(step, accuracy)

    @functools.cached_property
    def _exact_gradients(self) -> tuple[Tensor, ...]:
        """Of the same weights and input under plain autograd in ``exact_in``."""
        assert self.loss is not None
        pairs = [(f.to(self.exact_in), g.to(self.exact_in)) for f, g in copy.deepcopy(self.pairs)]
        x = self.x.detach().to(self.exact_in).requires_grad_()
        return torch.autograd.grad(self.loss(BUILDERS[STORED](pairs)(x)), [x, *_weights(pairs)])


def _weights(pairs: Pairs) -> list[nn.Parameter]:
    return list(nn.ModuleList(branch for pair in pairs for branch in pair).parameters())
