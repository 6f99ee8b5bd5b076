"""The stream operator on tensors of any shape, layout and float type. Arguments are not written."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from tapeless import dry_run
from tapeless.ops.memory import is_lazy
from tapeless.ops.stream import native, reference
from tapeless.ops.stream.reference import flatten

_KERNELS = {"reference": reference, "native": native}
_HALF_TYPES = (torch.bfloat16, torch.float16)
_REAL_TYPES = (torch.float32, torch.float64, *_HALF_TYPES)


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
    return not (tensor.is_meta or isinstance(tensor, FakeTensor) or dry_run.state.is_active)


def has_kernels(tensor: Tensor) -> bool:
    """Whether kernels can be called on it, if only for their allocations."""
    return dry_run.state.is_active or has_values(tensor)


def start(value: Tensor) -> Stream:
    """A stream that holds ``value``, which must be dense, as the result of ``clone`` is."""
    flat = flatten(value)
    return Stream(value.detach(), torch.zeros_like(flat, dtype=reference.compute_dtype(flat.dtype)))


def add(stream: Stream, term: Tensor, backend: str) -> tuple[Stream, Anchors | None, int]:
    """Add ``term``, of the stream's shape and no wider a type. Also returns its digest."""
    if not has_kernels(stream.value):
        return _placeholder(stream), None, 0
    value, residual, lossy, digest = _KERNELS[backend].add(*stream, _align(term, stream.value))
    if lossy is None:
        return Stream(value, residual), None, digest
    anchors = Anchors(lossy, flatten(stream.value)[lossy], stream.residual[lossy])
    return Stream(value, residual), anchors, digest


def subtract(
    stream: Stream, term: Tensor, anchors: Anchors | None, backend: str
) -> tuple[Stream, int]:
    """The stream before ``add``, bit for bit, if the digest is the one that ``add`` returned."""
    if not has_kernels(stream.value):
        return _placeholder(stream), 0
    value, residual, digest = _KERNELS[backend].subtract(*stream, _align(term, stream.value))
    if anchors is not None:
        flatten(value)[anchors.indices] = anchors.values
        residual[anchors.indices] = anchors.residuals
    return Stream(value, residual), digest


def can_sample(tensor: Tensor, device: torch.device) -> bool:
    """Whether ``tensor`` is real, on ``device`` and dense, as ``channels_last`` ones are too."""
    if not (_is_plain(tensor) and tensor.dtype in _REAL_TYPES and tensor.device == device):
        return False
    # FSDP frees the storage of weights that are still referred to.
    stored = tensor.untyped_storage().nbytes()
    dense = stored == tensor.nbytes and not tensor.storage_offset()
    return (dense or (stored > 0 and tensor.is_contiguous())) and has_values(tensor)


def digest_samples(tensors: Sequence[Tensor], backend: str) -> int:
    """A hash of a few elements of each tensor. All must pass ``can_sample``."""
    return int(_KERNELS[backend].digest_samples(tensors))


def digest(tensor: Tensor, backend: str) -> int:
    """A hash of every element of a strided tensor. It may depend on the strides."""
    if not has_kernels(tensor):
        return 0
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.dtype not in _REAL_TYPES:
        tensor = tensor.to(torch.float32)
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return int(_KERNELS[backend].digest_whole(tensor.permute(by_stride).contiguous()))


def _placeholder(stream: Stream) -> Stream:
    return Stream(torch.empty_like(stream.value), torch.empty_like(stream.residual))


def _is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its values."""
    return (
        (type(tensor) is Tensor or dry_run.state.is_active)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or is_lazy(tensor))
    )


def _align(term: Tensor, value: Tensor) -> Tensor:
    """``term`` laid out as ``value`` is, copied only if a kernel cannot read it as it stands."""
    if term.shape != value.shape or term.device != value.device:
        raise ValueError(
            f"A term of shape {tuple(term.shape)} on {term.device} cannot join a stream of shape "
            f"{tuple(value.shape)} on {value.device}."
        )
    types_match = term.dtype == value.dtype or (
        value.dtype == torch.float32 and term.dtype in _HALF_TYPES
    )
    if types_match and _is_plain(term) and term.stride() == value.stride():
        return term
    return torch.empty_like(value).copy_(term.detach())
