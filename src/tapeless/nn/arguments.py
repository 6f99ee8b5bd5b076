"""What every layer asks of its input."""

from torch import Tensor

from tapeless.ops.arguments import require_dense


def require_features(x: Tensor, features: int) -> None:
    require_dense("input", x)
    if x.dim() == 0 or x.shape[-1] != features:
        raise ValueError(f"The input must have shape (..., {features}), but got {tuple(x.shape)}.")
