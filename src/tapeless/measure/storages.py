"""The blocks of memory behind a tensor of any layout."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tapeless import torch_private
from tapeless.measure.events import Storage


def storages_of(tensor: Tensor) -> list[Storage]:
    if is_lazy(tensor):
        return []
    if tensor.is_mkldnn:
        return [Storage((tensor.device, torch.ops.mkldnn.data_ptr(tensor)), tensor.nbytes)]
    found = (storage_of(part) for part in dense_parts(tensor))
    return [each for each in found if each is not None]


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The tensors with a storage of their own that make up ``tensor``."""
    if torch_private.is_wrapped(tensor):
        parts = [torch_private.unwrapped(tensor)]
    elif torch_private.has_inner_tensors(tensor):
        names = tensor.__tensor_flatten__()[0]  # type: ignore[attr-defined]
        parts = [getattr(tensor, name) for name in names]
    elif tensor.layout == torch.sparse_coo:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        return [tensor]
    return [dense for part in parts if isinstance(part, Tensor) for dense in dense_parts(part)]


def storage_of(dense: Tensor) -> Storage | None:
    try:
        storage = dense.untyped_storage()
        is_meta = storage.device.type == "meta"
        address = 0 if is_meta else storage.data_ptr()
    except RuntimeError:  # A wrapper that hides its parts, or a tensor that is only a flag.
        return None
    address, size = torch_private.storage_id(storage) if is_meta else address, storage.nbytes()
    return Storage((dense.device, address), size) if address and size else None
