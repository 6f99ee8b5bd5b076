"""The stream operator on tensors of any shape, layout and float type. Arguments are not written."""

import torch
from torch import Tensor

from tapeless import dry_run, torch_private
from tapeless.backends import selection
from tapeless.ops.kernels import Kernels
from tapeless.ops.memory import is_lazy
from tapeless.ops.stream import reference
from tapeless.ops.stream.pool import Pool
from tapeless.ops.stream.reference import flatten
from tapeless.ops.stream.state import Anchors, Stream
from tapeless.ops.stream.trial import trial

KERNELS = Kernels(__package__, trial, exact=True)
_HALF_TYPES = (torch.bfloat16, torch.float16)
_REAL_TYPES = (torch.float32, torch.float64, *_HALF_TYPES)


def has_values(tensor: Tensor) -> bool:
    return not (
        tensor.is_meta or isinstance(tensor, torch_private.FakeTensor) or dry_run.state.is_active
    )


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
) -> tuple[Stream, Anchors | None]:
    """Add ``term``, of the stream's shape and no wider a type.

    A ``pool``, which only Triton's kernel takes, gets the anchors in place of the caller.
    """
    if not has_kernels(stream.value):
        return _placeholder(stream), None
    kernels, term = KERNELS[backend], _align(term, stream.value)
    if pool is not None:
        return Stream(*kernels.add_pooled(*stream, term, pool)), None
    value, residual, lossy = kernels.add(*stream, term)
    if lossy is None:
        return Stream(value, residual), None
    anchors = Anchors(lossy, flatten(stream.value)[lossy], stream.residual[lossy])
    return Stream(value, residual), anchors


def subtract(stream: Stream, term: Tensor, anchors: Anchors | None, backend: str) -> Stream:
    """The stream before ``add``, bit for bit, if the term is the one that was added."""
    if not has_kernels(stream.value):
        return _placeholder(stream)
    value, residual = KERNELS[backend].subtract(*stream, _align(term, stream.value))
    if anchors is not None:
        flatten(value)[anchors.indices] = anchors.values
        residual[anchors.indices] = anchors.residuals
    return Stream(value, residual)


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
