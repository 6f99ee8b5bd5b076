"""A butterfly in place of a dense linear layer."""

import math

import torch
from torch import Tensor, nn

from tapeless.nn import twiddles
from tapeless.nn.arguments import require_features
from tapeless.nn.complex_module import ComplexModule
from tapeless.ops.butterfly import binding
from tapeless.ops.butterfly.op import check_arguments
from tapeless.options import positive, require_choice


class Butterfly(ComplexModule):
    """Like ``torch.nn.Linear``, with ``O(n log n)`` weights and work.

    The input, ``(..., in_features)``, is padded with zeros to ``n``, a power of two. Each of
    ``ceil(out_features / n)`` stacks multiplies it by ``blocks`` butterflies, and the first
    ``out_features`` results are kept. ``twiddle`` is laid out as ``tapeless.ops.butterfly`` and
    torch_butterfly have it. Backward keeps only it and the input.

    ``tied`` shares the matrices within a stage, leaving ``4(n - 1)`` weights a block. ``init`` is
    ``"ortho"`` (random orthogonal or unitary matrices), ``"randn"`` or ``"identity"``. With one
    input feature there is no pair to mix, and so no weight but the bias.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        complex: bool = False,
        tied: bool = False,
        increasing_stride: bool = True,
        blocks: int = 1,
        init: str = "ortho",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = positive("in_features", in_features)
        self.out_features = positive("out_features", out_features)
        self.blocks = positive("blocks", blocks)
        require_choice("init", init, twiddles.INITS)
        self.tied, self.increasing_stride, self.init = bool(tied), bool(increasing_stride), init

        dtype = twiddles.weight_dtype(dtype, complex)
        stages = twiddles.stage_count(self.in_features)
        stacks = -(-self.out_features // 2**stages)
        shape = (stacks, self.blocks, *twiddles.block_shape(stages, tied))
        self.twiddle = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(self.twiddle.new_empty(self.out_features)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        twiddles.initialise(self.twiddle, self.init)
        if self.bias is not None:
            bound = 1 / math.sqrt(self.in_features)
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        require_features(x, self.in_features)
        twiddle, bias = self.twiddle, self.bias
        check_arguments(twiddle, x)
        y = binding.multiply(twiddle, x, self.increasing_stride, self.out_features)
        return y if bias is None else y + bias.to(y.dtype)

    def to_dense(self) -> Tensor:
        """The ``(out_features, in_features)`` weight of the equivalent ``Linear``."""
        identity = identity_like(self.twiddle, self.in_features)
        return binding.multiply(self.twiddle, identity, self.increasing_stride, self.out_features).T

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, complex={self.twiddle.is_complex()}, tied={self.tied}, "
            f"increasing_stride={self.increasing_stride}, blocks={self.blocks}"
        )


def identity_like(tensor: Tensor, size: int) -> Tensor:
    return torch.diag_embed(tensor.new_ones(size))
