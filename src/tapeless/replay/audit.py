"""Strategies that exist to test ``Invert`` on a user's model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from tapeless.eager import never_compiled
from tapeless.replay.ambient import Settings
from tapeless.replay.step import Step
from tapeless.replay.strategies import Audit, couple, couple_without_tape
from tapeless.strategies import Invert


class WatchedInvert(Audit):
    """``Invert``, comparing the input of every replay with a copy of the first."""

    def __init__(self) -> None:
        self.largest_error = 0.0
        self.replays = 0

    @never_compiled
    def couple(self, steps: Sequence[Step], halves: Sequence[Tensor]) -> list[Tensor]:
        return couple(Invert(), [self._watch(step) for step in steps], halves)

    def _watch(self, step: Step) -> Step:
        first: list[Tensor] = []

        def function(x: Tensor, kwargs: Mapping[str, Any]) -> Tensor:
            if first:
                self._compare(x.detach(), first[0])
            else:
                first.append(x.detach().clone())
            return step.function(x, kwargs)

        return replace(step, function=function)

    def _compare(self, rebuilt: Tensor, original: Tensor) -> None:
        self.replays += 1
        differs = (rebuilt != original) & ~(rebuilt.isnan() & original.isnan())
        if differs.any():
            error = (rebuilt - original)[differs].abs().max() / original.abs().max()
            self.largest_error = max(self.largest_error, float(error.nan_to_num(nan=1.0)))


class UnreplayedInvert(Audit):
    """The forward pass of ``Invert`` to the last bit, with every activation stored."""

    @never_compiled
    def couple(self, steps: Sequence[Step], halves: Sequence[Tensor]) -> list[Tensor]:
        with Settings.for_steps(halves[0].device).applied():
            return couple_without_tape(steps, halves)
