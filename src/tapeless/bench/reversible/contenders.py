"""The ways to run the same pairs of branches."""

import functools
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from tapeless.bench.schema import OURS
from tapeless.nn import ReversibleSequence

Pairs = Sequence[tuple[nn.Module, nn.Module]]
Forward = Callable[[Tensor], Tensor]

STORED = "stored"
RESIDUAL = "residual"
FULL_CHECKPOINT = "checkpoint, full"
PEERS = ("revlib", "revtorch", "memcnn")


def missing_peers() -> list[str]:
    return [name for name in PEERS if find_spec(name) is None]


def available(*, without: Sequence[str] = ()) -> list[str]:
    return [name for name in BUILDERS if name not in (*missing_peers(), *without)]


def _residual(pairs: Pairs) -> Forward:
    def forward(y: Tensor) -> Tensor:
        for f, g in pairs:
            y = y + f(y)
            y = y + g(y)
        return y

    return forward


def _couple(f: nn.Module, g: nn.Module, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    a = a + f(b)
    return a, b + g(a)


def _two_streams(pairs: Pairs, couple: Callable[..., tuple[Tensor, Tensor]] = _couple) -> Forward:
    def forward(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        for f, g in pairs:
            a, b = couple(f, g, a, b)
        return torch.cat([a, b], -1)

    return forward


def _checkpointed(pairs: Pairs, *, early_stop: bool) -> Forward:
    forward = _two_streams(pairs, functools.partial(checkpoint, _couple, use_reentrant=False))
    return set_checkpoint_early_stop(early_stop)(forward)


def _revlib(pairs: Pairs) -> Forward:
    import revlib

    branches = (branch for pair in pairs for branch in pair)
    stack: Forward = revlib.ReversibleSequential(*branches, split_dim=-1)
    return stack


def _revtorch(pairs: Pairs) -> Forward:
    import revtorch

    blocks = (revtorch.ReversibleBlock(f, g, split_along_dim=-1) for f, g in pairs)
    stack: Forward = revtorch.ReversibleSequence(nn.ModuleList(blocks))
    return stack


def _memcnn(pairs: Pairs) -> Forward:
    import memcnn

    couplings = (memcnn.AdditiveCoupling(f, g, split_dim=-1) for f, g in pairs)
    stack = nn.Sequential(*map(memcnn.InvertibleModuleWrapper, couplings))
    # It frees its input's storage, and counts the gradient of a leaf twice.
    return lambda x: stack(x.clone())


BUILDERS: dict[str, Callable[[Pairs], Forward]] = {
    RESIDUAL: _residual,
    STORED: _two_streams,
    "checkpoint": functools.partial(_checkpointed, early_stop=True),
    FULL_CHECKPOINT: functools.partial(_checkpointed, early_stop=False),
    OURS: ReversibleSequence,
    "revlib": _revlib,
    "revtorch": _revtorch,
    "memcnn": _memcnn,
}
