"""A chain of polygon folds as users call it."""

from torch import Tensor

from tapeless.ops.fold import binding
from tapeless.ops.fold.chain import Schedule, checked_chain
from tapeless.strategies import Recompute, Strategy


def fold_chain(
    x: Tensor,
    schedule: Schedule,
    *,
    ratio: Tensor | None = None,
    eps: float = 1e-6,
    memory: Strategy = Recompute(),
) -> Tensor:
    """Fold the vertices that ``schedule`` lists, one after another.

    ``x`` holds polygons of ``n >= 3`` vertices: complex ``(..., n)``, or real ``(..., 2n)`` with
    the real parts first. The result has its shape and dtype, and is computed in float64. With
    ``a, b, c`` the vertices ``j - 1, j, j + 1``, cyclically, folding ``j`` replaces ``b`` by

    ``v = (a * (b - c) - ratio * c * (b - a)) / d``, where ``d = (b - c) - ratio * (b - a)``

    and a guard adds ``eps`` to ``d`` wherever ``|d| < eps``. ``ratio`` is a real or complex tensor
    of one number for each step, and gets a gradient. Without it every ratio is -1, and each fold is
    its own inverse.

    ``Recompute()`` saves only the arguments, and runs the chain once or twice more in backward.
    ``Invert()`` also saves the float64 output and unfolds from it; the polygons that do not come
    back to their input are recomputed. ``Store()`` is plain autograd. All give the same output.
    """
    return binding.apply(x, ratio, checked_chain(x, schedule, ratio, eps), memory)
