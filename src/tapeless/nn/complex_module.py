"""A base for modules whose weights may be complex."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from tapeless.nn.twiddles import weight_dtype


class ComplexModule(nn.Module):
    """Its complex weights follow a change of precision, and stay complex.

    Otherwise ``double()`` skips them, and ``to(torch.float64)`` drops their imaginary parts.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            if not tensor.is_complex():
                return fn(tensor)
            probe = fn(tensor.new_empty(0, dtype=tensor.dtype.to_real()))
            dtype = weight_dtype(probe.dtype, complex=True)
            if dtype != tensor.dtype or probe.is_complex():
                return tensor.to(probe.device, dtype)
            parts = torch.view_as_real(tensor.resolve_conj())
            converted = fn(parts)
            return tensor if converted is parts else torch.view_as_complex(converted)

        super()._apply(convert, recurse)
        return self
