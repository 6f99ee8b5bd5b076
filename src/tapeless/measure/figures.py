"""The parts of a profile or a prediction. All sizes are in bytes."""

from dataclasses import dataclass
from typing import Literal

Phase = Literal["forward", "backward", "update"]

KINDS = ("temporaries", "activations", "gradients", "optimizer_state", "weights")
"""The fields of a ``Split``, in the order of ``events.Kind``."""


@dataclass(frozen=True, kw_only=True)
class Split:
    """Bytes of tensor memory, by what they are for."""

    activations: int = 0
    """Saved for backward, recomputed for it, or made by forward and still alive when it starts."""
    temporaries: int = 0
    """All else that the step makes: workspaces, intermediate results and their gradients."""
    gradients: int = 0
    optimizer_state: int = 0
    weights: int = 0
    """Parameters and buffers."""

    @property
    def total(self) -> int:
        return sum(getattr(self, kind) for kind in KINDS)


@dataclass(frozen=True, kw_only=True)
class ModuleMemory(Split):
    """A module's part of the memory at the peak, with that of the modules under its name."""

    saved_bytes: int = 0
    """Its part of the step's ``saved_bytes``."""
    calls: int = 0
    """How often the module itself was called, replays in backward aside."""


@dataclass(frozen=True, kw_only=True)
class Moment(Split):
    """The memory after ``event`` allocations and releases."""

    event: int
    phase: Phase


@dataclass(frozen=True, kw_only=True)
class Holding:
    """Blocks of one origin that are alive at the peak."""

    bytes: int
    blocks: int
    kind: Literal["activations", "temporaries"]
    operator: str
    """The one that made them, or the node of autograd's graph that did."""
    module: str | None
    """``*`` stands for several indices, and None for code outside the model."""
