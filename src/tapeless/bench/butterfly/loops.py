"""The butterfly as people write it in torch. Each takes one block's twiddle and ``(batch, n)``."""

from collections.abc import Iterator

import torch
from torch import Tensor


def broadcasting(twiddle: Tensor, x: Tensor) -> Tensor:
    """One product and one sum for each stage."""
    for stride, matrices in _stages(twiddle, x.shape[1]):
        pairs = x.view(len(x), -1, 1, 2, stride)
        x = (matrices.permute(0, 2, 3, 1) * pairs).sum(3).reshape(x.shape)
    return x


def stage_by_stage(twiddle: Tensor, x: Tensor) -> Tensor:
    """Four products for each stage, which makes smaller temporaries."""
    for stride, matrices in _stages(twiddle, x.shape[1]):
        a, b, c, d = matrices.flatten(2).permute(2, 0, 1).contiguous()
        low, high = x.view(len(x), -1, 2, stride).unbind(2)
        x = torch.stack((a * low + b * high, c * low + d * high), 2).view(x.shape)
    return x


def in_real_arithmetic(twiddle: Tensor, x: Tensor) -> Tensor:
    """``stage_by_stage`` on ``view_as_real`` of both: torch.compile has no complex arithmetic."""
    real, imaginary = x.unbind(-1)
    for stride, matrices in _stages(twiddle, x.shape[1]):
        weights = matrices.permute(2, 3, 4, 0, 1).contiguous()
        reals, imaginaries = (
            part.reshape(len(x), -1, 2, stride).unbind(2) for part in (real, imaginary)
        )
        sides = [
            (
                a[0] * reals[0] - a[1] * imaginaries[0] + b[0] * reals[1] - b[1] * imaginaries[1],
                a[0] * imaginaries[0] + a[1] * reals[0] + b[0] * imaginaries[1] + b[1] * reals[1],
            )
            for a, b in weights
        ]
        real, imaginary = (torch.stack(part, 2).flatten(1) for part in zip(*sides, strict=True))
    return torch.stack((real, imaginary), -1)


def _stages(twiddle: Tensor, n: int) -> Iterator[tuple[int, Tensor]]:
    """Each stride, and its matrices as ``(groups or 1, stride, 2, 2, ...)``."""
    strides = [2**stage for stage in range(n.bit_length() - 1)]
    is_tied = twiddle.shape[0] == n - 1
    for stride, part in zip(strides, twiddle.split(strides) if is_tied else twiddle, strict=True):
        yield stride, part.reshape(-1, stride, *part.shape[1:])
