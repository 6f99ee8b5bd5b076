"""Small operands of every kind, on which a kernel must give the reference's fingerprints."""

import math
from types import ModuleType

import torch
from torch import Tensor

from tapeless.ops.fingerprint.reference import BUCKETS, HASH, LARGEST, RECIPROCAL, Operand
from tapeless.ops.kernels import Draw

_ROWS, _RUN, _STEP = 70, 64, 96


def trial(kernels: ModuleType, draw: Draw, dtype: torch.dtype) -> list[Tensor]:
    values = draw(_ROWS * _STEP, dtype=torch.float32, scale=30)
    if dtype.is_floating_point:
        values[:3] = values.new_tensor([math.nan, -math.inf, -(2.0**120)])
    values = values.to(dtype)
    size = len(values) - 5
    operands = [Operand(values, size, size, size), Operand(values, _ROWS * _RUN, _RUN, _STEP)]
    table = torch.as_tensor(kernels.fingerprints(operands), device="cpu")
    sums = table[:, :BUCKETS] if dtype == torch.float64 else table[:, :BUCKETS].float()
    return [sums, table[:, LARGEST], table[:, RECIPROCAL], table[:, HASH].long() % 2**32]
