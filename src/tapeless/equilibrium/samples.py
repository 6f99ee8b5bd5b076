"""Arithmetic on each sample of a batch. The first dimension counts the samples."""

import torch
from torch import Tensor


def sizes(batch: Tensor) -> Tensor:
    """Euclidean norms, in float64: float32's squares would make a small force look like none."""
    wide = torch.float32 if batch.is_mps else torch.float64
    result: Tensor = torch.linalg.vector_norm(as_real(batch).flatten(1), dim=1, dtype=wide)
    return result


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """With 0/0 as 0."""
    return (numerator / denominator).masked_fill_(numerator == 0, 0)


def spread(values: Tensor, batch: Tensor) -> Tensor:
    """One value for each sample, or one for all, shaped to broadcast against ``batch``."""
    return values.view(len(values), *[1] * (batch.ndim - 1))


def scaled(batch: Tensor, factors: Tensor) -> Tensor:
    return (batch * spread(factors, batch)).to(batch.dtype)


def normalised(batch: Tensor) -> Tensor:
    """Each sample at unit length, or at zero if it has no direction."""
    return scaled(batch, 1 / sizes(batch)).nan_to_num_(0, 0, 0)


def zeroed(batch: Tensor, chosen: Tensor) -> Tensor:
    return batch.masked_fill(spread(chosen, batch), 0)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def probe(like: Tensor, seed: int = 0) -> Tensor:
    """A fixed Gaussian direction, which leaves the user's random state alone."""
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.randn(like.shape, dtype=like.dtype, device=like.device, generator=generator)


def shared_probe(batch: Tensor) -> Tensor:
    """The same for each sample, so that a sample's result does not depend on its place."""
    return probe(batch[:1]).expand_as(batch).contiguous()
