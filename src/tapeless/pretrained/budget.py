"""Choosing the fastest slots, tiles and chunk size that fit a budget.

A prediction takes seconds, and there are thousands of choices. So the predictions made so far give
a hopeful estimate of every choice, and the fastest that may fit is predicted next, until one does.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from tapeless.errors import BudgetError
from tapeless.measure.units import format_bytes
from tapeless.pretrained.forecast import LAYERS, LOSS, OTHER, Example, Forecast, forecast
from tapeless.pretrained.passes import Setup
from tapeless.pretrained.plan import Plan
from tapeless.pretrained.structure import Structure, head_of
from tapeless.replay import schedule
from tapeless.strategies import Recompute, Store, Strategy

# For the kernels' workspaces, which a prediction does not see.
_MARGIN = 1.03
_CHUNKS = [2**power for power in range(3, 13)]
_FIRST_CHUNK = 128
# Reading a weight matrix takes as long as multiplying this many rows by it. The first is measured;
# the second is about a data-centre GPU's ratio of arithmetic to bandwidth.
_ROWS_PER_READ_ON_CPU, _ROWS_PER_READ_ELSEWHERE = 32, 256


class Choice(NamedTuple):
    slots: int | None = None
    tiles: int = 1
    chunk: int | None = None
    stores: bool = False

    @classmethod
    def of(cls, memory: Strategy, chunk: int | None) -> "Choice":
        if isinstance(memory, Recompute):
            return cls(memory.slots, memory.tiles, chunk)
        return cls(chunk=chunk, stores=True)


class Planner:
    """For a model that is patched with ``setup``, whose ``notes`` must be collecting."""

    def __init__(
        self, model: nn.Module, structure: Structure, setup: Setup, example: Example
    ) -> None:
        self._model, self._structure, self._setup, self._example = model, structure, setup, example
        self._base = setup.plan
        self._forecasts: dict[Choice, Forecast] = {}
        self._first_choice = Choice(chunk=_FIRST_CHUNK if self._base.chunks_loss else None)
        self._first = self._predict(self._first_choice)
        self._stacks = [each for each in self._first.stacks if each.calls]
        self._clock = _Clock(structure, self._first)
        self.largest_state = self._first.largest_state
        self.depth = max((each.calls for each in self._stacks), default=1)
        self.batch = max((each.state_shape[0] for each in self._stacks), default=1)

    def plan(self, choice: Choice) -> Plan:
        return replace(self._applied(choice), peak_bytes=self._predict(choice).peak_bytes)

    def fastest_within(self, budget: int) -> Plan:
        room = budget / _MARGIN
        while True:
            hopeful = (each for each in self._by_speed() if self._estimate(each) <= room)
            choice = next(hopeful, None)
            if choice is not None and self._predict(choice).peak_bytes <= room:
                break
            # Only the smallest choice can show that a peak outside the layers will not shrink.
            if choice is None or (not choice.stores and self._predict(choice).peaks[OTHER] > room):
                smallest = self.smallest()
                if self._predict(smallest).peak_bytes > room:
                    raise self._too_small(budget, smallest)
                if choice is None:
                    choice = smallest
                    break
        return replace(self.plan(choice), budget_bytes=budget)

    def smallest(self) -> Choice:
        untiled = Choice(1 if self.depth > 1 else None, 1, self._chunks()[0])
        tiled = untiled._replace(tiles=self.tile_counts()[-1])
        return min((untiled, tiled), key=lambda each: self._predict(each).peak_bytes)

    def tile_counts(self) -> list[int]:
        """The fewest tiles that give each size of tile."""
        if "tiles" in (self._setup.notes or ()):
            return [1]
        return sorted({math.ceil(self.batch / size) for size in range(1, self.batch + 1)})

    def _chunks(self) -> list[int | None]:
        if not self._base.chunks_loss or "loss" in (self._setup.notes or ()):
            return [self._first_choice.chunk]
        return [each for each in _CHUNKS if each == _CHUNKS[0] or each < 2 * self._first.tokens]

    def _applied(self, choice: Choice) -> Plan:
        memory = Store() if choice.stores else Recompute(choice.slots, choice.tiles)
        return replace(self._base, memory=memory, loss_chunk=choice.chunk)

    def _predict(self, choice: Choice) -> Forecast:
        if choice not in self._forecasts:
            self._setup.plan = self._applied(choice)
            try:
                self._forecasts[choice] = forecast(self._model, self._structure, self._example)
            finally:
                self._setup.plan = self._base
        return self._forecasts[choice]

    def _too_small(self, budget: int, smallest: Choice) -> BudgetError:
        plan = self.plan(smallest)
        needed = math.floor(self._predict(smallest).peak_bytes * _MARGIN) + 1
        return BudgetError(
            f"Nothing fits a budget of {format_bytes(budget)}. The smallest that would do is "
            f"{format_bytes(needed, round_up=True)}, at {plan.forwards_per_layer:.1f} forwards per "
            "layer; a little more is much faster. Raise the budget, or use a smaller batch or a "
            "shorter context." + "".join(f" {note}" for note in (self._setup.notes or {}).values()),
            needed,
        )

    def _by_speed(self) -> list[Choice]:
        slots = [None, *range(self.depth - 1, 0, -1)]
        choices = [
            Choice(*each) for each in itertools.product(slots, self.tile_counts(), self._chunks())
        ]
        choices += [Choice(chunk=each, stores=True) for each in self._chunks()]
        return sorted(choices, key=self._clock.time)

    def _kept(self, slots: int | None) -> int:
        return sum(min(slots or each.calls, each.calls) * each.state_bytes for each in self._stacks)

    def _estimate(self, choice: Choice) -> float:
        if choice in self._forecasts:
            return self._forecasts[choice].peak_bytes
        alike = {c: each for c, each in self._forecasts.items() if c.stores == choice.stores}
        if not alike:
            # A layer stores most of what its replay needs, and at least twice its input.
            return 2 * self._kept(None)

        def own(stage: str, size: str) -> dict[float, float]:
            """Each prediction's peak in the stage, less the kept states, by the stage's size."""
            return {
                self._size(c, size): each.peaks[stage] - self._kept(c.slots)
                for c, each in alike.items()
            }

        estimates = [
            _extend(own(LAYERS, "tiles"), self._size(choice, "tiles")),
            _extend(own(LOSS, "chunk"), self._size(choice, "chunk")),
            own(OTHER, "")[1],
        ]
        return max(estimates) + self._kept(choice.slots)

    def _size(self, choice: Choice, of: str) -> float:
        if of == "tiles":
            return math.ceil(self.batch / choice.tiles)
        return min(choice.chunk or 1, self._first.tokens or 1) if of == "chunk" else 1


def _extend(known: Mapping[float, float], size: float) -> float:
    """Along the line through the two nearest points, or through zero if there is only one."""
    if size in known:
        return known[size]
    near, *others = sorted(known, key=lambda each: abs(math.log(each / size)))
    if not others:
        return known[near] * min(size / near, 1)
    slope = (known[others[0]] - known[near]) / (others[0] - near)
    return known[near] + max(slope, 0) * (size - near)


class _Clock:
    """A step's time, in multiplications by a weight for each token."""

    def __init__(self, structure: Structure, first: Forecast) -> None:
        self._stacks = [
            (use, *_weights(stack.layers.values()), len(stack.layers))
            for stack, use in zip(structure.stacks, first.stacks, strict=True)
            if use.calls
        ]
        head = head_of(structure.language_model())
        self._head, self._tokens = _weights([] if head is None else [head]), first.tokens
        is_on_cpu = all(each.is_cpu or each.is_meta for each in structure.entries[0].parameters())
        self._rows_per_read = _ROWS_PER_READ_ON_CPU if is_on_cpu else _ROWS_PER_READ_ELSEWHERE

    def time(self, choice: Choice) -> float:
        weights, trained = self._head
        chunks = math.ceil(self._tokens / (choice.chunk or self._tokens or 1))
        total = (2 * weights + trained) * (self._tokens + self._rows_per_read * chunks)
        for use, weights, trained, layers in self._stacks:
            forwards = use.calls if choice.stores else schedule.forwards(use.calls, choice.slots)
            rows = use.state_shape[:-1].numel() + self._rows_per_read * choice.tiles
            total += (forwards * weights + use.calls * (weights + trained)) * rows // layers
        return total


def _weights(modules: Iterable[nn.Module]) -> tuple[int, int]:
    """All of them, and those that are trained."""
    weights = [each for module in modules for each in module.parameters()]
    return sum(w.numel() for w in weights), sum(w.numel() for w in weights if w.requires_grad)
