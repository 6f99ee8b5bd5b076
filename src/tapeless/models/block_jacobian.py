"""The block's Jacobian in closed form.

A solve takes many products at one state. Autograd would evaluate GELU's derivative, the attention
weights and both norms again for each; here they are found once.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tapeless import torch_private
from tapeless.models.block import QK_EPS, Block, future

aten = torch.ops.aten


class BlockJacobian:
    """At the state ``z``. Made and used in grad mode, its products have gradients for the weights.

    Heads are folded into the batch, as ``(batch * heads, tokens, features)``.
    """

    def __init__(self, block: Block, z: Tensor) -> None:
        self._block = block
        self._z = z = z.detach().contiguous()
        norm = block.norm
        normed, mean, spread = torch.native_layer_norm(
            z, z.shape[-1:], norm.weight, norm.bias, norm.eps
        )
        self._statistics = (mean.detach(), spread.detach())
        hidden = F.linear(normed, block.hidden.weight, block.hidden.bias)
        self._gelu_slope = aten.gelu_backward(torch.ones_like(hidden), hidden, approximate="tanh")
        projection = block.query_key_value
        heads = self._split(F.linear(normed, projection.weight, projection.bias))
        self._pair, self._value = heads[:2], heads[2]
        self._features = heads.shape[-1]
        if block.qk_norm:
            self._gains = (self._pair.square().mean(-1, keepdim=True) + QK_EPS).rsqrt()
            self._pair = self._pair * self._gains
        # The scores' own scale is folded in, for the products that take the other of the pair.
        scales = block.sharpness.repeat(len(z), 1, 1) / math.sqrt(self._features)
        self._query, self._key = self._pair * scales
        scores = self._query @ self._pair[1].mT
        self._weights = scores.masked_fill(future(z), -math.inf).softmax(-1)

    def vjp(self, vector: Tensor) -> Tensor:
        block, (batch, tokens, width) = self._block, vector.shape
        mixed = vector @ block.attention_output.weight
        mixed = mixed.unflatten(-1, (block.heads, -1)).transpose(1, 2).flatten(0, 1)
        scores = self._through_softmax(torch.bmm(mixed, self._value.mT))
        query = self._through_qk_norm(torch.bmm(scores, self._key), 0)
        key = self._through_qk_norm(torch.bmm(scores.mT, self._query), 1)
        parts = (query, key, torch.bmm(self._weights.mT, mixed))
        projected = torch.stack([self._by_token(part) for part in parts], 2)
        hidden = (vector @ block.hidden_output.weight) * self._gelu_slope
        normed = torch.addmm(
            projected.view(batch * tokens, 3 * width) @ block.query_key_value.weight,
            hidden.flatten(0, 1),
            block.hidden.weight,
        )
        pulled = self._through_norm(normed.view(vector.shape) * block.norm.weight)
        return torch.add(pulled, vector, alpha=-(1 + block.leak))

    def jvp(self, vector: Tensor) -> Tensor:
        block = self._block
        normed = self._through_norm(vector) * block.norm.weight
        query, key, value = self._split(F.linear(normed, block.query_key_value.weight))
        scores = torch.bmm(self._through_qk_norm(query, 0), self._key.mT)
        scores = scores.baddbmm_(self._query, self._through_qk_norm(key, 1).mT)
        mixed = torch.bmm(self._through_softmax(scores), self._value).baddbmm_(self._weights, value)
        hidden = F.linear(normed, block.hidden.weight) * self._gelu_slope
        pushed = F.linear(self._by_token(mixed).flatten(2), block.attention_output.weight)
        pushed += F.linear(hidden, block.hidden_output.weight)
        return pushed.add_(vector, alpha=-(1 + block.leak))

    def _split(self, projected: Tensor) -> Tensor:
        return self._block.split_heads(projected).contiguous().flatten(1, 2)

    def _by_token(self, heads: Tensor) -> Tensor:
        return torch.unflatten(heads, 0, (len(self._z), self._block.heads)).transpose(1, 2)

    # These three Jacobians are symmetric, so each serves both products.

    def _through_norm(self, vector: Tensor) -> Tensor:
        z, wanted = self._z, (True, False, False)
        result: Tensor = aten.native_layer_norm_backward(
            vector, z, z.shape[-1:], *self._statistics, None, None, wanted
        )[0]
        return result

    def _through_qk_norm(self, vector: Tensor, which: int) -> Tensor:
        if not self._block.qk_norm:
            return vector
        unit = self._pair[which]
        along = (vector * unit).sum(-1, keepdim=True)
        return torch.addcmul(vector, unit, along, value=-1 / self._features) * self._gains[which]

    def _through_softmax(self, vector: Tensor) -> Tensor:
        return torch_private.softmax_backward(vector, self._weights, -1, vector.dtype)
