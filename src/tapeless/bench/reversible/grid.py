"""One pair of ``Linear`` layers shared by every depth, at the sizes of xformers' benchmark.

With default weights the stream grows about 1.7-fold a pair, which is what breaks floating-point
inversion, and overflows at the greater depths. Weights divided by the depth keep it steady.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from tapeless.backends.environment import free_bytes
from tapeless.bench.reversible import contenders
from tapeless.bench.reversible.contenders import FULL_CHECKPOINT, RESIDUAL
from tapeless.bench.reversible.workload import Workload, tolerance
from tapeless.bench.schema import Case, Plot, Section, Trial
from tapeless.measure.timing import time_once

SHAPES = ((16384, 32), (2048, 256), (128, 4096))
DEPTHS = (4, 32, 256)
DTYPES = ("float16", "float32")
PASSES = {"forward": "forward", "backward": "forward and backward"}
WEIGHTS = {"published": "default weights", "scaled": "weights / depth"}

# The quickest cells are run until this many seconds are spoken for: by default, and with --full.
BUDGET_SECONDS = {False: 35, True: 600}
_QUICK_STEP_SECONDS = {False: 0.05, True: 1.0}
_PROBE_SHARE = 16
_SET_UP_SECONDS = 0.3


class _Cell(NamedTuple):
    weights: str
    dtype: str
    passes: str
    shape: tuple[int, int]
    depth: int


def sections(full: bool) -> list[Section]:
    names = contenders.available(without=(FULL_CHECKPOINT,))
    cells = [_Cell(*each) for each in itertools.product(WEIGHTS, DTYPES, PASSES, SHAPES, DEPTHS)]
    skipped = _choose_skipped(cells, len(names), full)
    tables = [_growth_section()]
    for (weights, dtype, passes), group in itertools.groupby(cells, lambda cell: cell[:3]):
        cases = [
            Case(
                {"BxK": "{}x{}".format(*cell.shape), "depth": cell.depth},
                names,
                functools.partial(_prepare, cell),
                tolerance(dtype),
                _rounds(cell, full),
                skip_reason=skipped.get(cell),
            )
            for cell in group
        ]
        title = f"Shared Linear pair: {dtype}, {PASSES[passes]}, {WEIGHTS[weights]}"
        plots = {"": Plot("seconds", "depth")}
        tables.append(Section(f"grid-{weights}-{dtype}-{passes}", title, cases, "columns", plots))
    return tables


def _growth_section() -> Section:
    """Small enough to run on any machine."""
    cases = [
        Case(
            {"precision": precision, "depth": depth},
            contenders.available(without=(RESIDUAL, FULL_CHECKPOINT)),
            functools.partial(
                _prepare,
                _Cell("published", dtype, "backward", (256, 64), depth),
                autocast=precision == "autocast",
            ),
            tolerance(precision),
            rounds=0,
        )
        for precision, dtype in (("float32",) * 2, ("bfloat16",) * 2, ("autocast", "float32"))
        for depth in (32, 64)
    ]
    return Section("growth", "A growing stream: shared Linear pair, 256x64", cases, "columns")


def _prepare(cell: _Cell, *, autocast: bool = False) -> Callable[[str], Trial]:
    torch.manual_seed(0)
    (batch, features), dtype = cell.shape, getattr(torch, cell.dtype)
    f, g = nn.Linear(features, features), nn.Linear(features, features)
    if cell.weights == "scaled":
        for weight in (*f.parameters(), *g.parameters()):
            weight.detach().div_(cell.depth)
    x = torch.rand(1, batch, 2 * features).to(dtype)
    loss = torch.norm if cell.passes == "backward" else None
    return Workload([(f.to(dtype), g.to(dtype))] * cell.depth, x, loss, autocast).trial


def _step_seconds(cell: _Cell) -> float:
    forward, backward = _layer_seconds(cell.shape, cell.dtype)
    return 2 * cell.depth * (2 * forward + backward if cell.passes == "backward" else forward)


def _rounds(cell: _Cell, full: bool) -> int:
    return 5 if _step_seconds(cell) < _QUICK_STEP_SECONDS[full] else 1


def _choose_skipped(cells: list[_Cell], contender_count: int, full: bool) -> dict[_Cell, str]:
    def seconds(cell: _Cell) -> float:
        return contender_count * _step_seconds(cell) * (1 + _rounds(cell, full)) + _SET_UP_SECONDS

    skipped, spent, free = {}, 0.0, free_bytes(torch.get_default_device())
    # One of the deepest cells goes first, so that even a short run shows the overflow.
    first = min((cell for cell in cells if cell.depth == DEPTHS[-1]), key=seconds)
    for cell in sorted(cells, key=lambda cell: (cell != first, seconds(cell))):
        # The float64 reference stores two tensors a pair.
        if 2 * 16 * cell.depth * cell.shape[0] * cell.shape[1] > free:
            skipped[cell] = "too large for this machine"
        elif spent + seconds(cell) > BUDGET_SECONDS[full]:
            skipped[cell] = "too slow on this machine" + ("" if full else " without --full")
        else:
            spent += seconds(cell)
    return skipped


@functools.cache
def _layer_seconds(shape: tuple[int, int], dtype: str) -> tuple[float, float]:
    """The times of one residual layer's two passes. Slow ones are scaled up from fewer rows."""
    layer = nn.Linear(shape[1], shape[1], dtype=getattr(torch, dtype))

    def probe(rows: int) -> tuple[float, float]:
        x = torch.rand(rows, shape[1], dtype=layer.weight.dtype, requires_grad=True)
        y = x + layer(x)
        forward = min(time_once(lambda: x + layer(x), x.device) for _ in range(3))
        return forward, time_once(lambda: y.backward(x.detach()), x.device)

    forward, backward = (_PROBE_SHARE * each for each in probe(shape[0] // _PROBE_SHARE))
    return (forward, backward) if forward + backward > 3 else probe(shape[0])
