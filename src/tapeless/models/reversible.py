"""A causal language model whose activation memory does not depend on its depth."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tapeless.models.branches import CausalAttention, FeedForward
from tapeless.models.output import ModelOutput
from tapeless.nn.reversible import ReversibleSequence
from tapeless.strategies import Invert, Strategy


class ReversibleTransformer(nn.Module):
    """``depth`` pairs of pre-norm causal attention and feed-forward, on two streams of ``width``.

    Both streams start as the token plus position embedding, and the head reads their sum. The
    parameters are those of an ordinary transformer of the same size. ``context`` is the longest
    sequence that it takes; ``memory`` is passed to its ``ReversibleSequence``, ``stack``.
    """

    def __init__(
        self,
        vocab: int,
        width: int,
        heads: int,
        context: int,
        depth: int,
        *,
        memory: Strategy = Invert(),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = {"vocab": vocab, "width": width, "heads": heads, "context": context, "depth": depth}
        for name, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{name} must be a positive integer, but got {size!r}.")
        if width % heads:
            raise ValueError(f"width ({width}) must be a multiple of heads ({heads}).")
        self.context = context
        with torch.device(device or torch.get_default_device()):
            self.token_embedding = nn.Embedding(vocab, width)
            self.position_embedding = nn.Embedding(context, width)
            pairs = [(CausalAttention(width, heads), FeedForward(width)) for _ in range(depth)]
            self.stack = ReversibleSequence(pairs, memory=memory)
            self.norm = nn.LayerNorm(width)
            self.output = nn.Linear(width, vocab)
        with torch.no_grad():
            for embedding in (self.token_embedding, self.position_embedding):
                embedding.weight.mul_(0.1)
            # The sum of all branches then starts at the same size whatever the depth.
            for attention, feed_forward in pairs:
                for projection in (attention.output, feed_forward.output):
                    projection.weight.div_(math.sqrt(2 * depth))
                    projection.bias.zero_()
        self.to(dtype=dtype)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> ModelOutput:
        """``tokens`` and ``targets`` are integers of shape ``(batch, length)``.

        ``targets[:, i]`` is the token that follows ``tokens[:, i]``; -100 leaves a position out.
        """
        if targets is not None and targets.shape != tokens.shape:
            raise ValueError(
                f"targets must have the shape of tokens, {tuple(tokens.shape)}, but got "
                f"{tuple(targets.shape)}."
            )
        logits = self.head(self.stack(self.embed(tokens).repeat(1, 1, 2)))
        loss_dtype = torch.promote_types(logits.dtype, torch.float32)
        loss = None
        if targets is not None:
            loss = F.cross_entropy(logits.flatten(0, 1).to(loss_dtype), targets.flatten().long())
        return ModelOutput(logits, loss, logits.new_zeros((), dtype=loss_dtype))

    def embed(self, tokens: Tensor) -> Tensor:
        """``(batch, length)`` tokens to the ``(batch, length, width)`` start of each stream."""
        if tokens.is_floating_point() or tokens.is_complex():
            raise TypeError(f"tokens must be integers, but got {tokens.dtype}.")
        if tokens.ndim != 2 or not 1 <= tokens.shape[1] <= self.context:
            raise ValueError(
                f"tokens must have shape (batch, length) with a length of 1 to {self.context}, "
                f"the model's context, but got {tuple(tokens.shape)}."
            )
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        embedded: Tensor = self.token_embedding(tokens.long()) + self.position_embedding(positions)
        return embedded

    def head(self, state: Tensor) -> Tensor:
        """The ``(batch, length, 2 * width)`` joined streams to logits."""
        first, second = state.chunk(2, -1)
        logits: Tensor = self.output(self.norm(first + second))
        return logits

    @torch.no_grad()
    def generate(
        self,
        prompt: Tensor,
        count: int,
        *,
        temperature: float = 1.0,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """``prompt``, of shape ``(batch, length)``, followed by ``count`` sampled tokens.

        Each token sees the ``context`` before it. A temperature of 0 picks the likeliest.
        """
        if count < 0 or not temperature >= 0:
            raise ValueError(
                f"count and temperature must not be negative, but got {count} and {temperature}."
            )
        tokens = prompt
        for _ in range(count):
            logits = self(tokens[..., -self.context :]).logits[:, -1].float()
            if temperature == 0:
                chosen = logits.argmax(-1, keepdim=True)
            else:
                chosen = (logits / temperature).softmax(-1).multinomial(1, generator=generator)
            tokens = torch.cat([tokens, chosen], 1)
        return tokens
