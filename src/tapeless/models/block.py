"""The equilibrium transformer's force."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tapeless import torch_private
from tapeless.models import holomorphic

QK_EPS = 1e-6

_OUTPUT_GAIN = 0.1
# The share of a whole step, z = (x + G(z)) / (1 + leak), that converges soonest.
_DAMPING = 0.8


class Block(nn.Module):
    """``x - (1 + leak) * z + Attention(LayerNorm(z)) + FFN(LayerNorm(z))``, real or complex."""

    def __init__(self, width: int, heads: int, leak: float, qk_norm: bool) -> None:
        super().__init__()
        self.heads = heads
        self.leak = leak
        self.qk_norm = qk_norm
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        # At unit RMS a small head's scores span too little to single out one token.
        self.sharpness = nn.Parameter(torch.ones(heads, 1, 1))
        self.attention_output = nn.Linear(width, width)
        self.hidden = nn.Linear(width, 4 * width)
        self.hidden_output = nn.Linear(4 * width, width)
        for layer in (self.query_key_value, self.hidden):
            initialise(layer, 1.0)
        for layer in (self.attention_output, self.hidden_output):
            initialise(layer, _OUTPUT_GAIN)

    def forward(self, z: Tensor, x: Tensor) -> Tensor:
        pull = self._complex_pull(z) if z.is_complex() else self._pull(z)
        return torch.add(x, z, alpha=-(1 + self.leak)) + pull

    @property
    def plain_step(self) -> float:
        return _DAMPING / (1 + self.leak)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, leak={self.leak}, qk_norm={self.qk_norm}"

    def is_stock(self) -> bool:
        """Whether its weights alone say what it computes: no adapter, hook or subclass."""
        linears = (self.query_key_value, self.attention_output, self.hidden, self.hidden_output)
        return (
            is_stock(self, Block)
            and is_stock(self.norm, nn.LayerNorm)
            and self.norm.bias is not None
            and all(is_stock(layer, nn.Linear) for layer in linears)
        )

    def split_heads(self, projected: Tensor) -> Tensor:
        """``(batch, tokens, 3 * width)`` to ``(3, batch, heads, tokens, features)``."""
        return torch.unflatten(projected, -1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def _pull(self, z: Tensor) -> Tensor:
        normed = self.norm(z)
        query, key, value = self.split_heads(self.query_key_value(normed))
        if self.qk_norm:
            query, key = (F.rms_norm(each, each.shape[-1:], eps=QK_EPS) for each in (query, key))
        mixed = F.scaled_dot_product_attention(query * self.sharpness, key, value, is_causal=True)
        attended: Tensor = self.attention_output(mixed.transpose(1, 2).flatten(2))
        fed: Tensor = self.hidden_output(F.gelu(self.hidden(normed), approximate="tanh"))
        return attended + fed

    def _complex_pull(self, z: Tensor) -> Tensor:
        normed = holomorphic.layer_norm(self.norm, z)
        query, key, value = self.split_heads(holomorphic.linear(self.query_key_value, normed))
        if self.qk_norm:
            query, key = (holomorphic.unit_rms(each, QK_EPS) for each in (query, key))
        scores = query * (self.sharpness / math.sqrt(query.shape[-1])) @ key.mT
        mixed = holomorphic.softmax(scores, future(z)) @ value
        attended = holomorphic.linear(self.attention_output, mixed.transpose(1, 2).flatten(2))
        hidden = holomorphic.gelu(holomorphic.linear(self.hidden, normed))
        return attended + holomorphic.linear(self.hidden_output, hidden)


def future(z: Tensor) -> Tensor:
    """``(tokens, tokens)``, true where a query may not see a key."""
    return torch.ones(z.shape[1], z.shape[1], dtype=torch.bool, device=z.device).triu_(1)


def initialise(layer: nn.Linear, gain: float) -> None:
    nn.init.normal_(layer.weight, std=gain / math.sqrt(layer.in_features))
    nn.init.zeros_(layer.bias)


def is_stock(module: nn.Module, kind: type[nn.Module]) -> bool:
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        torch_private.global_hooks,
        torch_private.global_pre_hooks,
    )
    weights = module.parameters(recurse=False)
    return (
        type(module) is kind
        and "forward" not in vars(module)
        and not any(hooks)
        and all(type(weight) in (Tensor, nn.Parameter) for weight in weights)
    )
