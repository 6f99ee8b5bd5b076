"""A transformer's operations, continued to complex states. Torch's own conjugate, or refuse."""

import math

import torch
from torch import Tensor, nn


def multiply(x: Tensor, matrix: Tensor) -> Tensor:
    """By a real matrix, in half the work of a complex product."""
    return torch.complex(x.real @ matrix, x.imag @ matrix) if x.is_complex() else x @ matrix


def linear(layer: nn.Linear, x: Tensor) -> Tensor:
    y = multiply(x, layer.weight.T)
    return y if layer.bias is None else y.add_(layer.bias)


def unit_rms(x: Tensor, eps: float) -> Tensor:
    return x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt()


def layer_norm(layer: nn.LayerNorm, x: Tensor) -> Tensor:
    y = unit_rms(x - x.mean(-1, keepdim=True), layer.eps)
    y = y if layer.weight is None else y * layer.weight
    return y if layer.bias is None else y + layer.bias


def softmax(x: Tensor, hidden: Tensor | None = None) -> Tensor:
    """Over the last dimension, leaving out the ``hidden`` entries."""
    real = x.real if hidden is None else x.real.masked_fill(hidden, -math.inf)
    # Real functions of the parts are many times quicker than torch's complex exponential.
    size = real.softmax(-1)
    powers = torch.complex(size * x.imag.cos(), size * x.imag.sin())
    return powers * powers.sum(-1, keepdim=True).reciprocal()


def gelu(x: Tensor) -> Tensor:
    """The tanh form, which is ``x * sigmoid(u)``."""
    u = x * (x * x * 0.044715 + 1) * (2 * math.sqrt(2 / math.pi))
    # Beyond this the sigmoid is zero in any dtype's digits, and the exponential would overflow.
    size = u.real.clamp(min=-40).neg().exp()
    return x / torch.complex(1 + size * u.imag.cos(), -size * u.imag.sin())
