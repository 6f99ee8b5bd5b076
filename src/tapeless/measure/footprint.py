"""The memory figures that a profile and a prediction share."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tapeless.measure import plots, summaries
from tapeless.measure.documents import Stored
from tapeless.measure.figures import KINDS, Holding, ModuleMemory, Moment, Phase, Split
from tapeless.measure.layout import Displayed, Part

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class Footprint(Stored, Displayed):
    peak_bytes: int
    """The most tensor memory alive during the step, above what was alive before it."""
    saved_bytes: int
    """The most distinct storage held for backward at one time, parameters aside."""
    saved_tensors: int
    """How many times autograd was given a tensor to keep."""
    device: str = "cpu"
    """Whose memory all this is: the accelerator with the highest peak, if the step uses any."""
    peak_phase: Phase = "forward"
    before: Split = field(default_factory=Split, repr=False)
    """What the step starts with. Of older tensors, only weights, gradients and optimizer state."""
    at_peak: Split = field(default_factory=Split, repr=False)
    """All that is alive at the peak: ``at_peak.total == before.total + peak_bytes``."""
    modules: Mapping[str, ModuleMemory] = field(default_factory=dict, repr=False, hash=False)
    """By the names of ``model.named_modules()``; empty without ``model``."""
    largest: tuple[Holding, ...] = field(default=(), repr=False)
    """The twenty largest groups of activations and temporaries at the peak."""
    timeline: tuple[Moment, ...] = field(default=(), repr=False)
    """Up to about 400 moments of the step, the peak among them."""

    @property
    def rise(self) -> Split:
        """``at_peak`` less ``before``, which splits ``peak_bytes``. A part may be negative."""
        pairs = ((kind, getattr(self.at_peak, kind) - getattr(self.before, kind)) for kind in KINDS)
        return Split(**dict(pairs))

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Memory over the step, as a matplotlib figure. It is also saved to ``path``, if given."""
        return plots.draw({"": self}, path)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle from an earlier release lacks the later fields.
        self.__init__(**state)  # type: ignore[misc]

    def _parts(self) -> list[Part]:
        return summaries.of_step(self)
