"""Pre-norm transformer pairs of width 128, on 8 sequences of 128 tokens."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tapeless.bench.reversible import contenders
from tapeless.bench.reversible.contenders import FULL_CHECKPOINT, RESIDUAL, STORED
from tapeless.bench.reversible.workload import Workload, tolerance
from tapeless.bench.schema import OURS, Case, Plot, Section, Trial
from tapeless.models.branches import CausalAttention, FeedForward

WIDTH, HEADS, BATCH, TOKENS = 128, 4, 8, 128

_SHAPE = f"width {WIDTH}, batch {BATCH}, {TOKENS} tokens"


def sections(full: bool) -> list[Section]:
    everyone = contenders.available()
    accurate = contenders.available(without=(RESIDUAL, FULL_CHECKPOINT))
    if full:
        rounds = {4: 41, 32: 41, 128: 3}
        scaling = [_case(depth, "float32", everyone, rounds[depth], True) for depth in rounds]
    else:
        scaling = [_case(4, "float32", everyone, 5), _case(32, "float32", everyone, 5)]
        scaling.append(_case(128, "float32", [STORED, "checkpoint", OURS], 0, True))
    reduced = [
        _case(depth, precision, accurate, 0)
        for precision in ("bfloat16", "autocast")
        for depth in ((4, 32, 128) if full else (4,))
    ]
    return [
        Section(
            "transformer",
            f"Transformer pairs in float32: {_SHAPE}",
            scaling,
            "rows",
            {"-memory": Plot("peak_bytes", "depth"), "-time": Plot("seconds", "depth")},
        ),
        Section("precision", f"Transformer pairs in bfloat16: {_SHAPE}", reduced, "columns"),
    ]


def _case(
    depth: int, precision: str, names: Sequence[str], rounds: int, process_growth: bool = False
) -> Case:
    return Case(
        {"precision": precision, "depth": depth},
        names,
        functools.partial(_prepare, depth, precision),
        tolerance(precision),
        rounds,
        process_growth,
    )


def _prepare(depth: int, precision: str) -> Callable[[str], Trial]:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    pairs = [
        (CausalAttention(WIDTH, HEADS).to(dtype), FeedForward(WIDTH).to(dtype))
        for _ in range(depth)
    ]
    x = torch.randn(BATCH, TOKENS, 2 * WIDTH).to(dtype)
    return Workload(pairs, x, _mean_square, autocast=precision == "autocast").trial


def _mean_square(y: Tensor) -> Tensor:
    return y.square().mean()
