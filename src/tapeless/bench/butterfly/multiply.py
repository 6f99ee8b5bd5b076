"""One butterfly of size n on a batch, forward and backward, in single precision."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from tapeless.bench import limits
from tapeless.bench.butterfly import loops
from tapeless.bench.passes import both_passes
from tapeless.bench.schema import OURS, Case, Parameters, Plot, Section, Trial
from tapeless.nn import Butterfly

SHAPES = ((4096, 10), (4096, 256), (1024, 256), (1024, 2048))
QUICK_SHAPES = ((4096, 10), (1024, 256))
WIDTHS = (16, 64, 256, 1024, 4096)
BATCHES = (1, 256)
TURN_SECONDS = 0.02

PLAIN, STAGES, COMPILED, DENSE, FFT = "plain", "by stage", "compiled", "Linear", "torch.fft"
ARITHMETIC, TRAFFIC = "FMA limit", "copy limit"


def sections(full: bool) -> list[Section]:
    names = [STAGES, PLAIN, COMPILED, DENSE, FFT, OURS, TRAFFIC]
    names += [ARITHMETIC] if limits.can_spin() else []
    rounds = 21 if full else 7
    result = []
    for tied in (False, True) if full else (False,):
        for complex in (False, True):
            kind = f"{'complex' if complex else 'real'}-{'tied' if tied else 'untied'}"
            # The dense layer and the FFT are the same whether or not the butterfly is tied.
            shown = [name for name in names if not (tied and name in (DENSE, FFT))]
            cases = [
                _case({"n x batch": f"{n}x{batch}"}, n, batch, complex, tied, shown, rounds)
                for n, batch in (SHAPES if full else QUICK_SHAPES)
            ]
            title = f"A {kind.replace('-', ', ')} butterfly, forward and backward"
            result.append(Section(kind, title, cases, "rows", speed_ups=True))
    widths = [
        _case({"batch": batch, "n": n}, n, batch, False, False, [STAGES, DENSE, FFT, OURS], rounds)
        for batch in BATCHES
        for n in WIDTHS
    ]
    title = "A real butterfly against its width, forward and backward"
    plots = {"-time": Plot("seconds", "n"), "-memory": Plot("peak_bytes", "n")}
    return [*result, Section("widths", title, widths, "rows", plots, speed_ups=True)]


def multiply_adds(n: int, batch: int, complex: bool) -> int:
    """Four a pair for each of forward, the rebuilt levels and the two gradients.

    The last level is not rebuilt, and a complex one is four real ones.
    """
    stages = n.bit_length() - 1
    return batch * n // 2 * 4 * (4 * stages - 1) * (4 if complex else 1)


def _case(
    parameters: Parameters,
    n: int,
    batch: int,
    complex: bool,
    tied: bool,
    names: Sequence[str],
    rounds: int,
) -> Case:
    own = functools.partial(prepare, n, batch, complex, tied)
    return Case(parameters, names, own, 1e-5, rounds, saved_bytes=True, turn_seconds=TURN_SECONDS)


def prepare(n: int, batch: int, complex: bool, tied: bool) -> Callable[[str], Trial]:
    torch.manual_seed(0)
    layer = Butterfly(n, n, bias=False, complex=complex, tied=tied)
    x = torch.randn(batch, n, dtype=layer.twiddle.dtype, requires_grad=True)
    gradient = torch.randn_like(x)
    block = nn.Parameter(layer.twiddle.detach()[0, 0])

    def trial(name: str) -> Trial:
        if name == OURS:
            return both_passes(lambda: layer(x), (layer.twiddle, x), gradient, comparable=True)
        if name == DENSE:
            dense = nn.Linear(n, n, bias=False, dtype=x.dtype)
            return both_passes(lambda: dense(x), (dense.weight, x), gradient, comparable=False)
        if name == FFT:
            fft = torch.fft.fft if complex else torch.fft.rfft
            return both_passes(lambda: fft(x), (x,), torch.randn_like(fft(x)), comparable=False)
        if name == ARITHMETIC:
            return limits.arithmetic(multiply_adds(n, batch, complex))
        if name == TRAFFIC:
            return limits.traffic(x, gradient)
        if name == COMPILED:
            return _compiled(block, x, gradient)
        loop = loops.broadcasting if name == PLAIN else loops.stage_by_stage
        return both_passes(lambda: loop(block, x), (block, x), gradient, comparable=True)

    return trial


def _compiled(block: Tensor, x: Tensor, gradient: Tensor) -> Trial:
    loop = loops.stage_by_stage
    if x.is_complex():
        loop = loops.in_real_arithmetic
        block, x, gradient = (torch.view_as_real(each.detach()) for each in (block, x, gradient))
        block, x = nn.Parameter(block), x.requires_grad_()
    # Past a few shapes, the compiler would fall back to eager.
    torch.compiler.reset()
    compiled = torch.compile(loop, fullgraph=True, dynamic=False)
    return both_passes(lambda: compiled(block, x), (block, x), gradient, comparable=True)
