"""One adapted ``Linear``: forward, backward and a step of Adam."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from tapeless.bench.schema import OURS, Case, Section, Trial
from tapeless.nn import ButterflyAdapter

WIDTH, BATCH, RANK = 4096, 256, 8
LORA = f"LoRA, rank {RANK}"


def section(full: bool) -> Section:
    cases = [
        Case(
            {"input gradient": "needed" if needed else "not needed"},
            [LORA, OURS],
            functools.partial(_prepare, needed),
            tolerance=1e-6,
            rounds=41 if full else 9,
            saved_bytes=True,
        )
        for needed in (True, False)
    ]
    return Section("adapter", f"An adapter's step at width {WIDTH}, batch {BATCH}", cases, "rows")


class _LowRank(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear
        self.down = nn.Linear(WIDTH, RANK, bias=False)
        self.up = nn.Linear(RANK, WIDTH, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.linear(x) + self.up(self.down(x))
        return y


def _prepare(input_gradient: bool) -> Callable[[str], Trial]:
    torch.manual_seed(0)
    linear = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
    x = torch.randn(BATCH, WIDTH, requires_grad=input_gradient)
    gradient = torch.randn(BATCH, WIDTH)

    def trial(name: str) -> Trial:
        layer = ButterflyAdapter(linear) if name == OURS else _LowRank(linear)
        optimizer = torch.optim.Adam(each for each in layer.parameters() if each.requires_grad)

        def step() -> list[Tensor]:
            # Both start as the frozen layer, so their first outputs agree.
            y = layer(x)
            y.backward(gradient)
            optimizer.step()
            optimizer.zero_grad()
            x.grad = None
            return [y]

        return Trial(step)

    return trial
