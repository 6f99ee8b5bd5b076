"""What a stream is made of."""

from typing import NamedTuple

from torch import Tensor


class Stream(NamedTuple):
    value: Tensor
    """What the model sees. Dense, with its dimensions in any order."""
    residual: Tensor
    """What rounding to ``value`` left out. Flat and real, in the order of ``value``'s memory."""


class Anchors(NamedTuple):
    """The earlier state of the elements whose addition could not be undone."""

    indices: Tensor
    values: Tensor
    residuals: Tensor
