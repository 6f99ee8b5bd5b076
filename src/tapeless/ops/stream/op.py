"""The stream operator on tensors of any shape, layout and float type. Arguments are not written."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from tapeless.ops.stream import native, reference

_KERNELS = {"reference": reference, "native": native}
_HALF_TYPES = (torch.bfloat16, torch.float16)


class Stream(NamedTuple):
    value: Tensor
    """What the model sees. Dense, with its dimensions in any order."""
    residual: Tensor
    """What rounding to ``value`` left out. Flat and real, in the order of ``value``'s memory."""


class Anchors(NamedTuple):
    """The earlier state of the elements whose addition could not be undone."""

    indices: Tensor
    values: Tensor
    residuals: Tensor


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def start(value: Tensor) -> Stream:
    """A stream that holds ``value``, which must be dense, as the result of ``clone`` is."""
    value = value.detach()
    flat = _flatten(value)
    return Stream(value, torch.zeros_like(flat, dtype=reference.compute_dtype(flat.dtype)))


def add(stream: Stream, term: Tensor, backend: str) -> tuple[Stream, Anchors | None, int]:
    """Add ``term``, of the stream's shape and no wider a type. Also returns its digest."""
    if not has_values(stream.value):
        return _placeholder(stream), None, 0
    flat = _flatten(stream.value)
    value, residual, lossy, term_digest = _KERNELS[backend].add(
        flat, stream.residual, _flatten_like(term, stream.value)
    )
    anchors = None if lossy is None else Anchors(lossy, flat[lossy], stream.residual[lossy])
    return Stream(_unflatten(value, stream.value), residual), anchors, term_digest


def subtract(
    stream: Stream, term: Tensor, anchors: Anchors | None, backend: str
) -> tuple[Stream, int]:
    """The stream before ``add``, bit for bit, if the digest is the one that ``add`` returned."""
    if not has_values(stream.value):
        return _placeholder(stream), 0
    value, residual, term_digest = _KERNELS[backend].subtract(
        _flatten(stream.value), stream.residual, _flatten_like(term, stream.value)
    )
    if anchors is not None:
        value[anchors.indices] = anchors.values
        residual[anchors.indices] = anchors.residuals
    return Stream(_unflatten(value, stream.value), residual), term_digest


def digest(tensor: Tensor, backend: str) -> int:
    """A position-dependent hash of a floating-point tensor."""
    if not has_values(tensor):
        return 0
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return int(_KERNELS[backend].digest(_flatten(dense)))


def _placeholder(stream: Stream) -> Stream:
    return Stream(torch.empty_like(stream.value), torch.empty_like(stream.residual))


def _flatten(dense: Tensor) -> Tensor:
    flat = dense.as_strided((dense.numel(),), (1,))
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _unflatten(flat: Tensor, like: Tensor) -> Tensor:
    if like.is_complex():
        flat = torch.view_as_complex(flat.view(-1, 2))
    return flat.as_strided(like.shape, like.stride()).detach()


def _flatten_like(term: Tensor, value: Tensor) -> Tensor:
    """``term`` in the order of ``value``'s memory, copied only if a kernel cannot read it."""
    if term.shape != value.shape or term.device != value.device:
        raise ValueError(
            f"A term of shape {tuple(term.shape)} on {term.device} cannot join a stream of shape "
            f"{tuple(value.shape)} on {value.device}."
        )
    term = term.detach()
    half_into_single = value.dtype == torch.float32 and term.dtype in _HALF_TYPES
    readable = (
        type(term) is Tensor
        and (term.dtype == value.dtype or half_into_single)
        and term.stride() == value.stride()
        and not (term.is_neg() or term.is_conj() or term._is_zerotensor())
    )
    return _flatten(term if readable else torch.empty_like(value).copy_(term))
