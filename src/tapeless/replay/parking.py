"""Handing a state to autograd, so that an enclosing stack, checkpoint or hook manages it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tapeless.errors import ReplayError


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def span(self) -> int:
        """How many elements lie from the first to the last."""
        if not self.shape.numel():
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class Parked:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._layouts = list(map(Layout.of, tensors))
        # Flat, because hooks such as save_on_cpu's need not keep the strides.
        flat = [
            tensor.detach().as_strided((layout.span(),), (1,))
            for tensor, layout in zip(tensors, self._layouts, strict=True)
        ]
        self._output = _Save.apply(torch.empty(0, device="cpu", requires_grad=True), flat)

    def fetch(self) -> list[Tensor]:
        """Call this once: ``checkpoint`` gives each tensor back only once."""
        tensors = []
        for flat, layout in zip(self._output.grad_fn.saved_tensors, self._layouts, strict=True):
            if (flat.numel(), flat.dtype, flat.device) != (layout.span(), *layout[2:]):
                raise ReplayError(
                    "A saved-tensor hook around a stack of layers changed the size, dtype or "
                    "device of its state. Use a hook that gives tensors back as it got them."
                )
            tensors.append(flat.contiguous().as_strided(layout.shape, layout.strides))
        return tensors


class _Save(torch.autograd.Function):
    """A node outside the graph, used only for its saved tensors."""

    @staticmethod
    def forward(ctx: Any, trigger: Tensor, tensors: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty_like(trigger)
