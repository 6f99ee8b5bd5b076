"""Running operators on shapes alone."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from tapeless.trees import map_leaves


class Fakes:
    """Fake tensors of a mode of its own. Meta tensors are taken to be on ``device``."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # A fallback kernel would run on real zeros.
        self._mode = FakeTensorMode(allow_fallback_kernels=False)
        # A foreign kernel then gets an error, and not a null pointer to write through.
        self._mode._allow_unsafe_data_ptr_access = False
        self._moved: dict[int, tuple[Tensor, Tensor]] = {}

    def owns(self, value: object) -> bool:
        return type(value) is FakeTensor and value.fake_mode is self._mode

    def like(self, tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """A dense tensor with a storage of its own, and dimensions in the same order."""
        order = list(range(tensor.ndim))
        if 0 not in tensor.stride():
            order.sort(key=tensor.stride, reverse=True)
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            meta = torch.empty_permuted(
                shape or tensor.shape, order, dtype=tensor.dtype, device="meta"
            )
            return FakeTensor(self._mode, meta, self._device_for(tensor.device))

    def moved(self, value: Any) -> Any:
        """A budget is planned on meta weights too, which autocast would pass over."""
        if not isinstance(value, Tensor) or not value.is_meta or self.device.type == "meta":
            return value
        if id(value) not in self._moved:
            self._moved[id(value)] = value, self.like(value).requires_grad_(value.requires_grad)
        return self._moved[id(value)][1]

    def run(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext():
            args, kwargs = map_leaves((tuple(args), kwargs), self._converted)
            return self._mode.dispatch(func, (), args, kwargs)

    def _converted(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return self._device_for(value)
        if not isinstance(value, Tensor) or self.owns(value):
            return value
        meta = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        return FakeTensor(self._mode, meta, self._device_for(value.device))

    def _device_for(self, device: torch.device) -> torch.device:
        return self.device if device.type == "meta" else device
