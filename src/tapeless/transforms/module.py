"""The module that every transform is."""

import torch
from torch import Tensor, nn

from tapeless.nn.arguments import require_features
from tapeless.nn.butterfly import identity_like
from tapeless.nn.complex_module import ComplexModule
from tapeless.ops.butterfly import binding
from tapeless.ops.butterfly.layout import COMPUTE_TYPES
from tapeless.ops.butterfly.op import check_arguments


class Transform(ComplexModule):
    """A trainable linear map of ``(..., features)``, made by this package's functions.

    The input may be real or complex. ``twiddle`` is untied and starts with decreasing strides;
    every entry of it trains.
    """

    order: Tensor | None

    def __init__(
        self, twiddle: Tensor, features: int, *, order: Tensor | None = None, real: bool = False
    ) -> None:
        """``order`` permutes the result. With ``real``, the map is the butterfly's real part."""
        super().__init__()
        self.features, self.real = features, real
        self.twiddle = nn.Parameter(twiddle)
        self.register_buffer("order", None if order is None else order.to(twiddle.device))

    def forward(self, x: Tensor) -> Tensor:
        require_features(x, self.features)
        twiddle = self.twiddle
        if self.real and x.is_complex():
            # By linearity, so that a trained map is the same for both kinds of input.
            return torch.complex(*self.forward(torch.stack((x.real, x.imag))))
        operand = x
        if twiddle.is_complex() and x.is_floating_point():
            is_half = x.dtype == torch.float16 and twiddle.dtype == torch.complex32
            operand = x.to(twiddle.dtype if is_half else torch.promote_types(x.dtype, torch.cfloat))
        check_arguments(twiddle, operand)
        y = binding.multiply(twiddle, operand, False, self.features)
        if self.order is not None:
            # On this axis gather is twice as fast as index_select, but it has no complex32.
            wide = y.to(COMPUTE_TYPES[y.dtype])
            y = wide.gather(-1, self.order.expand(y.shape)).to(y.dtype)
        return y.real.to(x.dtype).contiguous() if self.real else y

    def to_dense(self) -> Tensor:
        """The matrix ``M`` for which ``forward(x)`` is ``x @ M.T``."""
        return self.forward(identity_like(self.twiddle.real, self.features)).T

    def extra_repr(self) -> str:
        return f"features={self.features}"
