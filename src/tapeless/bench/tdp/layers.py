"""One layer, forward and backward, in float32."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from tapeless.bench import pages
from tapeless.bench.schema import OURS, Case, Section, Trial
from tapeless.bench.tdp.operator import formula
from tapeless.nn import TimeDependentLayerNorm, TimeDependentLinear

WIDTH = 1024
SHAPES = ((16, 256), (16, 1024), (16, 16), (16, 1))
MATERIALISED = "materialised"
LINEAR, NORM = "Linear", "LayerNorm"


def sections(full: bool) -> list[Section]:
    def section(kind: str, shapes: tuple[tuple[int, int], ...]) -> Section:
        cases = [
            Case(
                {"samples x tokens": f"{samples}x{tokens}"},
                [kind, OURS, MATERIALISED],
                functools.partial(_prepare, kind, samples, tokens),
                tolerance=1e-5,
                rounds=41 if full else 15,
                saved_bytes=True,
                pages=pages.REUSED,
            )
            for samples, tokens in shapes
        ]
        title = f"A time-dependent {kind} of width {WIDTH}, forward and backward"
        return Section(kind.lower(), title, cases, "rows")

    return [section(LINEAR, SHAPES if full else SHAPES[:1]), section(NORM, SHAPES[:1])]


def _materialised(
    layer: TimeDependentLinear | TimeDependentLayerNorm, x: Tensor, times: Tensor
) -> Tensor:
    """As DiMR does it: every sample's weights first, by the formula."""
    weight, bias = (
        formula(each.param0, each.param1, each.nodecay_weight + 1, each.nodecay_bias, times)
        for each in (layer.weight, layer.bias)
        if each is not None
    )
    if isinstance(layer, TimeDependentLinear):
        return torch.baddbmm(bias[:, None], x, weight)
    return torch.addcmul(bias[:, None], weight[:, None], functional.layer_norm(x, (WIDTH,)))


def _prepare(kind: str, samples: int, tokens: int) -> Callable[[str], Trial]:
    torch.manual_seed(0)
    layer = TimeDependentLinear(WIDTH, WIDTH) if kind == LINEAR else TimeDependentLayerNorm(WIDTH)
    plain = nn.Linear(WIDTH, WIDTH) if kind == LINEAR else nn.LayerNorm(WIDTH)
    with torch.no_grad():
        # While the two ends are equal, half of the gradients are zero.
        for each in layer.parameters():
            each.add_(torch.randn_like(each), alpha=0.02)
    x, times = torch.randn(samples, tokens, WIDTH, requires_grad=True), torch.rand(samples)
    gradient = torch.randn_like(x)
    forwards: dict[str, Callable[[], Tensor]] = {
        kind: lambda: plain(x),
        OURS: lambda: layer(x, times),
        MATERIALISED: lambda: _materialised(layer, x, times),
    }

    def trial(name: str) -> Trial:
        leaves = [x, *(plain if name == kind else layer).parameters()]
        return Trial(
            lambda: [y := forwards[name](), *torch.autograd.grad(y, leaves, gradient)],
            comparable=name != kind,
        )

    return trial
