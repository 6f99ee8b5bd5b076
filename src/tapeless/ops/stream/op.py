"""The stream operator on tensors of any shape, layout and float type. Arguments are not written."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from tapeless import dry_run
from tapeless.backends import selection
from tapeless.ops.kernels import Kernels
from tapeless.ops.memory import is_lazy
from tapeless.ops.stream import reference
from tapeless.ops.stream.pool import Pool
from tapeless.ops.stream.reference import flatten
from tapeless.ops.stream.state import Anchors, Digest, Stream
from tapeless.ops.stream.trial import trial

KERNELS = Kernels(__package__, trial, exact=True)
_HALF_TYPES = (torch.bfloat16, torch.float16)
_REAL_TYPES = (torch.float32, torch.float64, *_HALF_TYPES)


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor) or dry_run.state.is_active)


def has_kernels(tensor: Tensor) -> bool:
    """Whether kernels can be called on it, if only for their allocations."""
    return dry_run.state.is_active or has_values(tensor)


def backend_for(tensor: Tensor) -> str:
    if not has_kernels(tensor):
        return "reference"
    if (backend := selection.select(tensor.device)) != "triton":
        return backend
    dtype = tensor.dtype.to_real()
    dtype = dtype if dtype in _REAL_TYPES else torch.float32
    term_type = dtype
    if dtype == torch.float32 and tensor.is_cuda and torch.is_autocast_enabled("cuda"):
        term_type = torch.get_autocast_dtype("cuda")
    return KERNELS.choose(selection.requested(), tensor.device, dtype, term_type)


def start(value: Tensor) -> Stream:
    """A stream that holds ``value``, which must be dense, as the result of ``clone`` is."""
    flat = flatten(value)
    return Stream(value.detach(), torch.zeros_like(flat, dtype=reference.compute_dtype(flat.dtype)))


def add(
    stream: Stream, term: Tensor, backend: str, pool: Pool | None = None
) -> tuple[Stream, Anchors | None, Digest]:
    """Add ``term``, of the stream's shape and no wider a type. Also returns its digest.

    A ``pool``, which only Triton's kernel takes, gets the anchors in place of the caller.
    """
    if not has_kernels(stream.value):
        return _placeholder(stream), None, 0
    kernels, term = KERNELS[backend], _align(term, stream.value)
    if pool is not None:
        value, residual, digest = kernels.add_pooled(*stream, term, pool)
        return Stream(value, residual), None, digest
    value, residual, lossy, digest = kernels.add(*stream, term)
    if lossy is None:
        return Stream(value, residual), None, digest
    anchors = Anchors(lossy, flatten(stream.value)[lossy], stream.residual[lossy])
    return Stream(value, residual), anchors, digest


def subtract(
    stream: Stream, term: Tensor, anchors: Anchors | None, backend: str
) -> tuple[Stream, Digest]:
    """The stream before ``add``, bit for bit, if the digest is the one that ``add`` returned."""
    if not has_kernels(stream.value):
        return _placeholder(stream), 0
    value, residual, digest = KERNELS[backend].subtract(*stream, _align(term, stream.value))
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


def digest_samples(tensors: Sequence[Tensor], backend: str) -> Digest:
    """A hash of a few elements of each tensor. All must pass ``can_sample``."""
    return KERNELS[backend].digest_samples(tensors) if tensors else 0


def digest(tensor: Tensor, backend: str) -> Digest:
    """A hash of every element of a strided tensor. It may depend on the strides."""
    if not has_kernels(tensor):
        return 0
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.dtype not in _REAL_TYPES:
        tensor = tensor.to(torch.float32)
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    found: Digest = KERNELS[backend].digest_whole(tensor.permute(by_stride).contiguous())
    return found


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
