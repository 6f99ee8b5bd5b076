"""What every layer asks of its options and its input."""

import operator

from torch import Tensor

from tapeless.ops.arguments import require_dense


def positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, but got {value}.")
    return operator.index(value)


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; choose from {', '.join(choices)}.")


def require_features(x: Tensor, features: int) -> None:
    require_dense("input", x)
    if x.dim() == 0 or x.shape[-1] != features:
        raise ValueError(f"The input must have shape (..., {features}), but got {tuple(x.shape)}.")
