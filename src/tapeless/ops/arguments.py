"""What every operator asks of its arguments."""

import numbers

import numpy as np
import torch
from torch import Tensor

# The real dtypes that operators take, and what each is computed in.
COMPUTE_TYPES = {
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
}


def require_dense(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"The {name} must be a tensor, not {type(tensor).__name__}.")
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"The {name} is a {kind} tensor; convert it to a dense one.")


def is_autocasting(device_type: str) -> bool:
    # torch 2.11's compiler cannot trace the first question. Of its devices, only meta lacks it.
    if torch.compiler.is_compiling():
        return device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def is_number(value: object) -> bool:
    """A real one. torch.compile shows NumPy's as arrays, and some numbers as symbols."""
    if isinstance(value, np.ndarray):
        return value.ndim == 0
    kinds = (float, int, numbers.Real, torch.SymFloat, torch.SymInt)
    return isinstance(value, kinds) and not isinstance(value, bool)
