"""The butterfly multiply in plain torch, which is its specification.

A stage of stride s views a row as ``(n / 2s, 2, s)`` and multiplies each pair along the middle axis
by a 2x2 matrix. Its matrices are ``(stacks, n / 2s, s, 2, 2)``, with 1 for ``n / 2s`` if tied.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from tapeless.ops.butterfly.layout import COMPUTE_TYPES, Layout

# Backward takes so few rows at a time that their levels have at most this many elements.
_LEVEL_ELEMENTS = 2**25


def stages(twiddle: Tensor, layout: Layout) -> Iterator[Tensor]:
    """Each stage's matrices, in the order of application."""
    for index, block in enumerate(twiddle.unbind(1) if layout.stages else ()):
        strides = [1 << stage for stage in range(layout.stages)]
        order = 1 if _is_increasing(layout, index) else -1
        parts = block.split(strides, 1)[::order] if layout.tied else block.unbind(1)
        for stride, part in zip(strides[::order], parts, strict=True):
            yield part.reshape(layout.stacks, part.shape[1] // stride, stride, 2, 2)


def apply_stage(matrices: Tensor, level: Tensor) -> Tensor:
    """``level`` is ``(rows, stacks, n)``."""
    low, high = _halves(level, matrices)
    (a, b), (c, d) = (row.unbind(-1) for row in matrices.unbind(-2))
    return torch.stack((a * low + b * high, c * low + d * high), -2).reshape(level.shape)


def multiply(twiddle: Tensor, x: Tensor, layout: Layout) -> Tensor:
    """Differentiable, at the cost of storing every level."""
    level = _first_level(x, layout)
    for matrices in stages(twiddle.to(level.dtype), layout):
        level = apply_stage(matrices, level)
    joined = level.reshape(layout.rows, layout.stacks * layout.size)
    return joined[:, : layout.output_features].reshape(layout.output_shape).to(x.dtype)


def forward(twiddle: Tensor, x: Tensor, layout: Layout, out: Tensor) -> None:
    out.copy_(multiply(twiddle, x, layout))


def backward(
    twiddle: Tensor, x: Tensor, gradient: Tensor, layout: Layout, wanted: tuple[bool, bool]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the twiddle and the input, where wanted. Itself differentiable."""
    first_level = _first_level(x, layout)
    matrices = list(stages(twiddle.to(first_level.dtype), layout))
    gradient = gradient.reshape(layout.rows, layout.output_features).to(first_level.dtype)
    gradient = _padded(gradient, layout.stacks * layout.size).reshape(first_level.shape)
    rows = max(1, _LEVEL_ELEMENTS // max(1, len(matrices) * layout.stacks * layout.size))

    sums: list[Tensor] = []
    input_parts = []
    for level, part in zip(first_level.split(rows), gradient.split(rows), strict=True):
        levels = [level]
        for stage in matrices[:-1] if wanted[0] else ():
            levels.append(apply_stage(stage, levels[-1]))
        terms = []
        for stage in reversed(matrices):
            if wanted[0]:
                terms.append(_matrices_gradient(stage, levels.pop(), part))
            part = apply_stage(stage.transpose(-1, -2).conj(), part)
        sums = [a + b for a, b in zip(sums, terms, strict=True)] if sums else terms
        input_parts.append(part if layout.input_stacks != 1 else part.sum(1, keepdim=True))

    twiddle_gradient = input_gradient = None
    if wanted[0]:
        twiddle_gradient = _as_twiddle(sums[::-1], twiddle, layout)
    if wanted[1]:
        kept = torch.cat(input_parts).narrow(-1, 0, layout.input_width)
        input_gradient = kept.reshape(x.shape).to(x.dtype).contiguous()
    return twiddle_gradient, input_gradient


def _is_increasing(layout: Layout, block: int) -> bool:
    return layout.increasing == (block % 2 == 0)


def _padded(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else functional.pad(x, (0, width - x.shape[-1]))


def _first_level(x: Tensor, layout: Layout) -> Tensor:
    level = x.reshape(layout.rows, layout.input_stacks, layout.input_width)
    return _padded(level.to(COMPUTE_TYPES[x.dtype]), layout.size).expand(-1, layout.stacks, -1)


def _halves(level: Tensor, matrices: Tensor) -> tuple[Tensor, ...]:
    rows, stacks, size = level.shape
    stride = matrices.shape[2]
    return level.reshape(rows, stacks, size // (2 * stride), 2, stride).unbind(-2)


def _matrices_gradient(matrices: Tensor, level: Tensor, gradient: Tensor) -> Tensor:
    entries = [
        (outgoing * incoming.conj()).sum_to_size(matrices.shape[:3])
        for outgoing in _halves(gradient, matrices)
        for incoming in _halves(level, matrices)
    ]
    stacks, groups, stride = matrices.shape[:3]
    return torch.stack(entries, -1).reshape(stacks, groups * stride, 4)


def _as_twiddle(by_stage: list[Tensor], twiddle: Tensor, layout: Layout) -> Tensor:
    if not by_stage:
        return twiddle.new_zeros(twiddle.shape)
    parts = []
    for block in range(layout.blocks):
        order = -1 if layout.tied and not _is_increasing(layout, block) else 1
        parts += by_stage[block * layout.stages : (block + 1) * layout.stages][::order]
    return torch.cat(parts, 1).reshape(twiddle.shape).to(twiddle.dtype)
