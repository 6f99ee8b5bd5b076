"""Running operators on shapes alone."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from tapeless import torch_private
from tapeless.torch_private import FakeTensor, OpOverload
from tapeless.trees import map_leaves


class Fakes:
    """Fake tensors of a mode of its own. Meta tensors are taken to be on ``device``."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._mode = torch_private.new_fake_mode()
        self._moved: dict[int, tuple[Tensor, Tensor]] = {}

    def owns(self, value: object) -> bool:
        return type(value) is FakeTensor and value.fake_mode is self._mode

    def like(self, tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """A dense tensor with a storage of its own, and dimensions in the same order."""
        order = list(range(tensor.ndim))
        if 0 not in tensor.stride():
            order.sort(key=tensor.stride, reverse=True)
        with torch_private.no_torch_function(), torch_private.no_dispatch_modes():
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
        with (
            torch_private.no_dispatch_modes()
            if torch_private.count_dispatch_modes()
            else nullcontext()
        ):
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
