"""The ways to fold real ``(batch, 2n)`` polygons, and the standard experiment's input."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from tapeless import ops
from tapeless.bench.schema import OURS
from tapeless.strategies import Invert, Store

Fold = Callable[[Tensor, Sequence[int]], Tensor]

SWEEP = (0, 2, 4, 6, 1, 3, 5, 7)
EPS = 1e-6
EAGER, INVERT, STORE, GRU = "eager", "Invert()", "Store()", "GRU"
COMPILED, TUNED = "compiled", "compiled, tuned"


def octagons(batch: int) -> Tensor:
    """Regular ones on the unit circle, with noise."""
    torch.manual_seed(0)
    angles = torch.arange(8) * (math.pi / 4)
    return torch.cat((angles.cos(), angles.sin())) + 0.01 * torch.randn(batch, 16)


def sweeps(steps: int) -> list[int]:
    return list(SWEEP) * (steps // len(SWEEP))


def errors_by_polygon(found: Tensor, expected: Tensor) -> Tensor:
    distance = (found.detach().double() - expected.detach()).norm(dim=-1)
    return torch.where(distance == 0, 0.0, distance / expected.detach().norm(dim=-1))


def build(name: str) -> Fold:
    if name == EAGER:
        return per_vertex
    if name == GRU:
        gru = nn.GRU(16, 16, batch_first=True)
        return lambda x, schedule: gru(x[:, None].repeat(1, len(schedule), 1))[0][:, -1]
    if name in (COMPILED, TUNED):
        # Past a few shapes, the compiler would fall back to eager.
        torch.compiler.reset()
        return _compiled() if name == COMPILED else _tuned()
    if name == OURS:
        return ops.fold_chain
    return functools.partial(ops.fold_chain, memory={INVERT: Invert(), STORE: Store()}[name])


def per_vertex(x: Tensor, schedule: Sequence[int]) -> Tensor:
    """The definition in complex arithmetic, with a new polygon for each fold."""
    n = x.shape[1] // 2
    for j in schedule:
        a, b, c = (torch.complex(x[:, k % n], x[:, n + k % n]) for k in (j - 1, j, j + 1))
        p, q = b - c, a - b
        d = p - q
        v = (p * a - q * c) / d.add(d.abs() < EPS, alpha=EPS)
        x = x.clone()
        x[:, j], x[:, n + j] = v.real, v.imag
    return x


def _compiled() -> Fold:
    """One sweep, in real arithmetic as torch.compile has no other, on the input as it is given."""

    @torch.compile(fullgraph=True, dynamic=False)
    def sweep(x: Tensor) -> Tensor:
        parts = list(x.unbind(1))
        for j in SWEEP:
            corner = [(parts[k % 8], parts[8 + k % 8]) for k in (j - 1, j, j + 1)]
            parts[j], parts[8 + j] = _in_real_arithmetic(*corner)
        return torch.stack(parts, 1)

    return functools.partial(_repeated, sweep)


def _tuned() -> Fold:
    """The fastest form found: the batch last, and all even vertices at once, then all odd ones."""

    @torch.compile(fullgraph=True, dynamic=False)
    def sweep(x: Tensor) -> Tensor:
        even, odd = (each.unbind(0) for each in x.unbind(0))
        even = _in_real_arithmetic([each.roll(1, 0) for each in odd], even, odd)
        odd = _in_real_arithmetic(even, odd, [each.roll(-1, 0) for each in even])
        return torch.stack((torch.stack(even), torch.stack(odd)))

    def fold(x: Tensor, schedule: Sequence[int]) -> Tensor:
        by_parity = x.view(-1, 2, 4, 2).permute(3, 1, 2, 0).contiguous()
        return _repeated(sweep, by_parity, schedule).permute(3, 1, 2, 0).reshape(x.shape)

    return fold


def _repeated(sweep: Callable[[Tensor], Tensor], x: Tensor, schedule: Sequence[int]) -> Tensor:
    for _ in range(len(schedule) // len(SWEEP)):
        x = sweep(x)
    return x


def _in_real_arithmetic(
    a: Sequence[Tensor], b: Sequence[Tensor], c: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Each number is its real and its imaginary part."""
    p, q = (b[0] - c[0], b[1] - c[1]), (a[0] - b[0], a[1] - b[1])
    d = p[0] - q[0], p[1] - q[1]
    d = torch.where(d[0] * d[0] + d[1] * d[1] < EPS**2, d[0] + EPS, d[0]), d[1]
    real = p[0] * a[0] - p[1] * a[1] - (q[0] * c[0] - q[1] * c[1])
    imaginary = p[0] * a[1] + p[1] * a[0] - (q[0] * c[1] + q[1] * c[0])
    scale = 1 / (d[0] * d[0] + d[1] * d[1])
    return (real * d[0] + imaginary * d[1]) * scale, (imaginary * d[0] - real * d[1]) * scale
