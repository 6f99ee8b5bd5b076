"""The layers that users build with."""

from tapeless.nn.adapters import ButterflyAdapter, add_butterfly_adapters, merge_butterfly_adapters
from tapeless.nn.butterfly import Butterfly
from tapeless.nn.orthogonal import OrthogonalButterfly
from tapeless.nn.reversible import ReversibleSequence

__all__ = [
    "Butterfly",
    "ButterflyAdapter",
    "OrthogonalButterfly",
    "ReversibleSequence",
    "add_butterfly_adapters",
    "merge_butterfly_adapters",
]
