"""Handing the last state to autograd, so that an enclosing stack, checkpoint or hook manages it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tapeless.errors import ReplayError
from tapeless.ops.stream import Stream


class Parked:
    def __init__(self, streams: Sequence[Stream]) -> None:
        tensors = [tensor for stream in streams for tensor in stream]
        self._layouts = [(each.shape, each.stride(), each.dtype, each.device) for each in tensors]
        # Flat, because hooks such as save_on_cpu's need not keep the strides.
        flat = [tensor.as_strided((tensor.numel(),), (1,)) for tensor in tensors]
        self._output = _Save.apply(torch.empty(0, device="cpu", requires_grad=True), flat)

    def fetch(self) -> list[Stream]:
        """Call this once: ``checkpoint`` gives each tensor back only once."""
        tensors = []
        for flat, (shape, strides, dtype, device) in zip(
            self._output.grad_fn.saved_tensors, self._layouts, strict=True
        ):
            if (flat.numel(), flat.dtype, flat.device) != (shape.numel(), dtype, device):
                raise ReplayError(
                    "A saved-tensor hook around a reversible sequence changed the size, dtype or "
                    "device of its state. Use a hook that gives tensors back as it got them."
                )
            tensors.append(flat.contiguous().as_strided(shape, strides))
        return [Stream(*tensors[:2]), Stream(*tensors[2:])]


class _Save(torch.autograd.Function):
    """A node outside the graph, used only for its saved tensors."""

    @staticmethod
    def forward(ctx: Any, trigger: Tensor, tensors: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty_like(trigger)
