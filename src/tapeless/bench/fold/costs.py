"""Time and memory of the standard octagons, forward and backward on one thread."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tapeless.bench import limits
from tapeless.bench.fold import contenders
from tapeless.bench.fold.contenders import COMPILED, EAGER, GRU, INVERT, STORE, TUNED, Fold
from tapeless.bench.schema import OURS, Case, Parameters, Plot, Section, Trial
from tapeless.bench.target import is_building_on_cpu

SHAPES = ((32, 32), (4096, 1024), (1, 8), (4096, 32))
BATCH = 4096
STEPS = (32, 256, 1024, 4096)
ARITHMETIC = "FMA limit"
# Past this many steps float32 takes another path, so contenders are compared on these alone.
CHECKED_STEPS = 32
# The most folds, of all polygons together, that slow contenders get: by default, and with --full.
_MOST_FOLDS = {EAGER: (2**22, 2**24), STORE: (2**20, 2**20), GRU: (2**17, 2**22)}
# Float64 multiplications in the two forward passes of a fold and the backward one.
_MULTIPLICATIONS = 41


def sections(full: bool) -> list[Section]:
    def case(
        parameters: Parameters, batch: int, steps: int, names: Sequence[str], rounds: int
    ) -> Case:
        return Case(
            parameters,
            [n for n in names if n not in _MOST_FOLDS or batch * steps <= _MOST_FOLDS[n][full]],
            functools.partial(prepare, batch, steps),
            tolerance=0,
            rounds=rounds,
            saved_bytes=True,
            turn_seconds=0.05,
            threads=1,
        )

    names = [EAGER, GRU, COMPILED, TUNED, OURS, INVERT]
    names += [ARITHMETIC] if limits.can_spin() else []
    speed = [
        case({"batch x steps": f"{batch}x{steps}"}, batch, steps, names, 15 if full else 5)
        for batch, steps in (SHAPES if full else SHAPES[:2])
    ]
    growth = [
        case({"steps": steps}, BATCH, steps, [EAGER, STORE, OURS, INVERT], 5 if full else 1)
        for steps in STEPS
    ]
    passes = "forward and backward" + (" on one thread" if is_building_on_cpu() else "")
    plots = {"-time": Plot("seconds", "steps"), "-memory": Plot("peak_bytes", "steps")}
    return [
        Section("speed", f"Float32 octagons, {passes}", speed, "rows", speed_ups=True),
        Section("growth", f"{BATCH:,} octagons, {passes}", growth, "rows", plots, speed_ups=True),
    ]


def prepare(batch: int, steps: int) -> Callable[[str], Trial]:
    x, gradient = contenders.octagons(batch).requires_grad_(), torch.randn(batch, 16)

    def passes(fold: Fold, x: Tensor, schedule: Sequence[int]) -> list[Tensor]:
        y = fold(x, schedule)
        return [y, *torch.autograd.grad(y, x, gradient)]

    short, schedule = contenders.sweeps(min(steps, CHECKED_STEPS)), contenders.sweeps(steps)
    expected = passes(contenders.per_vertex, x.double(), short)

    def trial(name: str) -> Trial:
        if name == ARITHMETIC:
            # A float64 lane is two of float32.
            return limits.arithmetic(2 * _MULTIPLICATIONS * batch * steps)
        fold = contenders.build(name)
        for found, exact in zip(passes(fold, x, short), expected, strict=True):
            error = contenders.errors_by_polygon(found, exact).median()
            if name != GRU and not error < 1e-3:
                raise ValueError(f"the result differs from float64's by {error:.1e}")
        return Trial(lambda: passes(fold, x, schedule), comparable=False)

    return trial
