"""The layers that users build with."""

from tapeless.nn.reversible import ReversibleSequence

__all__ = ["ReversibleSequence"]
