"""A small sum that has every kind of element, on which a kernel must give the reference's bits."""

import math
from types import ModuleType

import torch
from torch import Tensor

from tapeless.ops.kernels import Draw
from tapeless.ops.stream.reference import compute_dtype

_SIZE = 2512


def trial(
    kernels: ModuleType, draw: Draw, dtype: torch.dtype, term_type: torch.dtype
) -> list[Tensor]:
    spread = draw(2, _SIZE, dtype=torch.float64, scale=12).exp2()
    value, term = (draw(2, _SIZE, dtype=torch.float64) * spread).to(dtype)
    info = torch.finfo(dtype)
    value[:4] = value.new_tensor([math.nan, math.inf, info.max, info.tiny / 4])
    term[2:6] = term.new_tensor([info.max, info.tiny / 2, math.nan, -0.0])
    term = term.to(term_type)
    residual = torch.zeros_like(value, dtype=compute_dtype(dtype))
    *once, lossy = kernels.add(value, residual, term)
    *twice, _ = kernels.add(*once, value)
    return [*once, *twice, *kernels.subtract(*twice, value), *kernels.subtract(*once, term), lossy]
