"""Strategies that exist to test ``Invert`` and ``Recompute`` on a user's model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from tapeless.eager import never_compiled
from tapeless.replay.ambient import Settings
from tapeless.replay.call import tensors_of
from tapeless.replay.recorder import Watched
from tapeless.replay.step import Branch, Step
from tapeless.replay.strategies import Audit, couple, couple_without_tape
from tapeless.strategies import Invert, Recompute

AnyStep = TypeVar("AnyStep", bound=Step)


class Watch:
    """Compares the input of every replay with a copy of the first."""

    def __init__(self) -> None:
        self.largest_error = 0.0
        self.replays = 0

    def over(self, step: AnyStep) -> AnyStep:
        first: list[Tensor] = []

        def function(state: Any, kwargs: Mapping[str, Any]) -> Any:
            tensors = [each.detach() for each in tensors_of(state)]
            if first:
                self.replays += 1
                for rebuilt, original in zip(tensors, first, strict=True):
                    self._compare(rebuilt, original)
            else:
                first.extend(each.clone() for each in tensors)
            return step.function(state, kwargs)

        return replace(step, function=function)

    def _compare(self, rebuilt: Tensor, original: Tensor) -> None:
        differs = (rebuilt != original) & ~(rebuilt.isnan() & original.isnan())
        if differs.any():
            error = (rebuilt - original)[differs].abs().max() / original.abs().max()
            self.largest_error = max(self.largest_error, float(error.nan_to_num(nan=1.0)))


class WatchedInvert(Audit):
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    @never_compiled
    def couple(self, steps: Sequence[Branch], halves: Sequence[Tensor]) -> list[Tensor]:
        return couple(Invert(), [self._watch.over(step) for step in steps], halves)


class WatchedRecompute(Watched):
    def __init__(self, memory: Recompute, watch: Watch) -> None:
        super().__init__(memory.slots, memory.tiles)
        self._watch = watch

    def watch(self, step: Step) -> Step:
        return self._watch.over(step)


class UnreplayedInvert(Audit):
    """The forward pass of ``Invert`` to the last bit, with every activation stored."""

    @never_compiled
    def couple(self, steps: Sequence[Branch], halves: Sequence[Tensor]) -> list[Tensor]:
        with Settings.for_steps(halves[0].device).applied():
            return couple_without_tape(steps, halves)
