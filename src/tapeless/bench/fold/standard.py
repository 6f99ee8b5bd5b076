"""The standard experiment: what 32 folds of 32 octagons save for backward."""

from collections.abc import Callable

import torch
from torch import Tensor

from tapeless.bench.fold import contenders
from tapeless.bench.fold.contenders import EAGER, GRU, INVERT, STORE
from tapeless.bench.schema import OURS, Case, Section, Trial
from tapeless.checking.gradients import relative_error
from tapeless.compat.fold import saved_bytes

BATCH = STEPS = 32


def section() -> Section:
    names = [EAGER, OURS, INVERT, STORE, GRU]
    case = Case({"batch x steps": f"{BATCH}x{STEPS}"}, names, _prepare, tolerance=1e-3, rounds=0)
    title = (
        "The standard experiment in float32, counting every save, the loss's two included.\n"
        f"Here and below, {OURS} is the default, Recompute()."
    )
    return Section("standard", title, [case], "rows")


def _prepare() -> Callable[[str], Trial]:
    x, schedule = contenders.octagons(BATCH).requires_grad_(), contenders.sweeps(STEPS)

    def trial(name: str) -> Trial:
        fold = contenders.build(name)

        def step() -> list[Tensor]:
            y = fold(x, schedule)
            torch.autograd.grad((y * y).mean(), x)
            return [y]

        def measure() -> dict[str, float]:
            size, count, _ = saved_bytes(lambda x: fold(x, schedule), x)
            found: dict[str, float] = {"every_save_bytes": size, "saves": count}
            if name != GRU:
                back = fold(fold(x.detach(), schedule), schedule[::-1])
                found["round_trip_error"] = relative_error([back], [x])
            return found

        return Trial(step, measure, comparable=name != GRU)

    return trial
