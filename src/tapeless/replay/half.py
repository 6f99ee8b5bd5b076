"""One half of the state: a stream, and the tensor that stands for it in autograd's graph."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tapeless.ops import stream


class Addition(NamedTuple):
    """What undoing one addition takes, beside the term."""

    digest: stream.Digest
    anchors: stream.Anchors | None
    narrower: stream.Stream | None
    """The whole earlier stream, if the term widened its dtype."""

    def tensors(self) -> tuple[Tensor, ...]:
        return (*(self.anchors or ()), *(self.narrower or ()))


def add(
    before: stream.Stream, term: Tensor, backend: str, pool: stream.Pool | None
) -> tuple[stream.Stream, Addition]:
    dtype = torch.promote_types(before.value.dtype, term.dtype)
    if dtype != before.value.dtype:
        after, _, digest = stream.add(stream.start(before.value.to(dtype)), term, backend, pool)
        return after, Addition(digest, None, before)
    after, anchors, digest = stream.add(before, term, backend, pool)
    return after, Addition(digest, anchors, None)


def subtract(
    after: stream.Stream, term: Tensor, addition: Addition, backend: str
) -> tuple[stream.Stream, stream.Digest]:
    before, digest = stream.subtract(after, term, addition.anchors, backend)
    return addition.narrower or before, digest


class Half:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.stream = stream.start(tensor)

    def add(self, term: Tensor, backend: str, pool: stream.Pool | None) -> Addition:
        self.stream, addition = add(self.stream, term, backend, pool)
        self.tensor = _Sum.apply(self.tensor, term, self.stream)
        return addition


class _Sum(torch.autograd.Function):
    """Gives a sum that the stream has already computed the derivative of an addition."""

    @staticmethod
    def forward(ctx: Any, base: Tensor, term: Tensor, result: stream.Stream) -> Tensor:
        ctx.real = (not base.is_complex(), not term.is_complex())
        return result.value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient.real if real else gradient for real in ctx.real), None

    @staticmethod
    def jvp(ctx: Any, base_tangent: Tensor, term_tangent: Tensor, _: None) -> Tensor:
        return base_tangent + term_tangent
