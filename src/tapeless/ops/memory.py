"""What native code may assume about a tensor's memory."""

import torch
from torch import Tensor

from tapeless import heap


def address_to_fill(tensor: Tensor) -> int:
    """Page faults on a large, fresh result can cost more than computing it, so make them few."""
    address, size = tensor.data_ptr(), tensor.nbytes
    if size >= heap.LARGEST_REUSED_BLOCK:
        heap.advise_huge_pages(address, size)
    return address


def is_lazy(tensor: Tensor) -> bool:
    """Whether a flag, and not its memory, makes the tensor conjugated, negated or zero."""
    return tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()


def resolved(tensor: Tensor) -> Tensor:
    """``tensor``, or a copy if its memory does not hold its values as they stand."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    require_storage(tensor)
    if tensor.is_conj() or tensor.is_neg():
        return tensor.resolve_conj().resolve_neg()
    return tensor


def require_storage(tensor: Tensor) -> None:
    """A storage can be shrunk under its tensor, as FSDP does to weights that are not in use."""
    span = tensor.nbytes
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = (1 + sum((size - 1) * step for size, step in steps)) * tensor.itemsize
    needed = int(tensor.storage_offset()) * tensor.itemsize + span
    held = tensor.untyped_storage().nbytes()
    if span and held < needed:
        raise ValueError(
            f"A tensor of shape {tuple(tensor.shape)} needs {needed} bytes, but its storage has "
            f"been resized to {held}. Restore it first; under FSDP, call the wrapped module."
        )


def may_overlap(first: Tensor, second: Tensor) -> bool:
    a, b = first.untyped_storage(), second.untyped_storage()
    return a.data_ptr() < b.data_ptr() + b.nbytes() and b.data_ptr() < a.data_ptr() + a.nbytes()
