"""What is held for backward."""

from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from tapeless import holdings


def saved_for_backward(step: Callable[[], object], model: nn.Module | None) -> tuple[int, int]:
    """The most bytes of distinct storage held at once, and how many times a tensor was saved."""
    ledger = _Ledger(model)
    with saved_tensors_hooks(ledger.save, _Receipt.unpack), holdings.listening(ledger.hold):
        step()
    return ledger.most_bytes, ledger.saves


class _Ledger:
    def __init__(self, model: nn.Module | None) -> None:
        weights = () if model is None else model.parameters()
        self._weights = {key for weight in weights for key, _ in _storages(weight)}
        self._holders: Counter[int] = Counter()
        self._bytes = 0
        self.most_bytes = 0
        self.saves = 0

    def save(self, tensor: Tensor) -> "_Receipt":
        self.saves += 1
        return self.hold(tensor)

    def hold(self, tensor: Tensor) -> "_Receipt":
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        storages = [
            (key, size)
            for key, size in _storages(tensor)
            if not is_weight and key not in self._weights
        ]
        for key, size in storages:
            self._bytes += 0 if self._holders[key] else size
            self._holders[key] += 1
        self.most_bytes = max(self.most_bytes, self._bytes)
        return _Receipt(self, tensor.detach(), storages)

    def release(self, storages: list[tuple[int, int]]) -> None:
        for key, size in storages:
            self._holders[key] -= 1
            self._bytes -= 0 if self._holders[key] else size


class _Receipt:
    def __init__(self, ledger: _Ledger, tensor: Tensor, storages: list[tuple[int, int]]) -> None:
        self._ledger = ledger
        self._tensor = tensor
        self._storages = storages
        self._version = 0 if tensor.is_inference() else tensor._version

    def unpack(self) -> Tensor:
        # Autograd skips its own check of this for tensors that went through hooks.
        if self._tensor._version != self._version:
            raise RuntimeError(
                "A tensor needed for the gradient was modified by an in-place operation."
            )
        return self._tensor

    def __del__(self) -> None:
        self._ledger.release(self._storages)


def _storages(tensor: Tensor) -> Iterator[tuple[int, int]]:
    """The identity and size of each storage behind ``tensor``."""
    if is_traceable_wrapper_subclass(tensor):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.layout == torch.sparse_coo:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    elif tensor.is_mkldnn:
        yield torch.ops.mkldnn.data_ptr(tensor), tensor.numel() * tensor.element_size()
        return
    else:
        storage = tensor.untyped_storage()
        yield storage._cdata, storage.nbytes()
        return
    for part in parts:
        if isinstance(part, Tensor):
            yield from _storages(part)
