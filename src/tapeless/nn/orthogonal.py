"""A butterfly of plane rotations."""

import math

import torch
from torch import Tensor, nn

from tapeless.nn import twiddles
from tapeless.nn.arguments import require_features
from tapeless.nn.butterfly import identity_like
from tapeless.ops.butterfly import binding
from tapeless.ops.butterfly.layout import COMPUTE_TYPES
from tapeless.options import positive, require_choice


class OrthogonalButterfly(nn.Module):
    """A rotation of ``(..., features)``, orthogonal at any width and whatever its ``angles``.

    Each pair of each stage turns by its own angle. A pair that reaches past ``features`` does not
    turn, and has none. ``init`` is ``"ortho"`` (uniform angles) or ``"identity"``. Sines and
    cosines are taken in float32 at least, so either the input or the angles may be of a half type.
    """

    def __init__(
        self,
        features: int,
        *,
        blocks: int = 1,
        init: str = "ortho",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.features = positive("features", features)
        self.blocks = positive("blocks", blocks)
        require_choice("init", init, ("ortho", "identity"))
        self.init = init
        dtype = twiddles.weight_dtype(dtype, complex=False)
        if dtype.is_complex:
            raise TypeError(f"Rotations are real, but got {dtype}; use Butterfly(complex=True).")
        count = sum(self._turning_pairs())
        self.angles = nn.Parameter(torch.empty(count, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.init == "identity":
            nn.init.zeros_(self.angles)
        else:
            nn.init.uniform_(self.angles, -math.pi, math.pi)

    def forward(self, x: Tensor) -> Tensor:
        require_features(x, self.features)
        return binding.multiply(twiddles.rotations(self._all_angles()), x, True, self.features)

    def inverse(self, y: Tensor) -> Tensor:
        """The ``x`` for which ``forward(x)`` is ``y``, up to rounding."""
        require_features(y, self.features)
        twiddle = twiddles.rotations(-self._all_angles().flip(1, 2))
        return binding.multiply(twiddle, y, self.blocks % 2 == 0, self.features)

    def to_dense(self) -> Tensor:
        """The matrix ``R`` for which ``forward(x)`` is ``x @ R.T``."""
        return self.forward(identity_like(self.angles, self.features)).T

    def extra_repr(self) -> str:
        return f"features={self.features}, blocks={self.blocks}"

    def _turning_pairs(self) -> list[int]:
        """How many pairs turn in each stage, in order of application. They are its first ones."""
        counts = []
        for stage in range(twiddles.stage_count(self.features)):
            stride = 2**stage
            whole, rest = divmod(self.features, 2 * stride)
            counts.append(whole * stride + max(0, rest - stride))
        return [count for block in range(self.blocks) for count in counts[:: (-1) ** block]]

    def _all_angles(self) -> Tensor:
        """``(1, blocks, m, n/2)``, with zeros for the pairs that do not turn."""
        stages = twiddles.stage_count(self.features)
        pairs = 2**stages // 2
        angles = self.angles.to(COMPUTE_TYPES[self.angles.dtype])
        if self.features != 2**stages:
            zeros = angles.new_zeros(pairs)
            parts = angles.split(self._turning_pairs())
            angles = torch.cat([each for part in parts for each in (part, zeros[len(part) :])])
        return angles.reshape(1, self.blocks, stages, pairs)
