"""Griewank's binomial schedule: the states to keep, so that the fewest steps are run again.

State ``i`` is the input of step ``i``. With ``slots`` states kept, and no step passed more than
``sweeps`` times, ``comb(slots + sweeps, slots)`` states can be visited from last to first.
"""

import itertools
from math import comb


def kept_on_the_way(start: int, target: int, slots: int | None) -> list[int]:
    """The states strictly between the two to keep. ``start`` is kept, and takes one slot."""
    if slots is None:
        return list(range(start + 1, target))
    kept = []
    while slots > 1 and target - start > 1:
        states = target - start + 1
        sweeps = _sweeps(states, slots)
        start += min(_reach(slots, sweeps - 1), states - _reach(slots - 1, sweeps - 1))
        slots -= 1
        if start < target:
            kept.append(start)
    return kept


def forwards(steps: int, slots: int | None) -> int:
    """How many calls forward and backward make in all. The output takes no slot."""
    slots = steps if slots is None else min(slots, steps)
    if not steps:
        return 0
    sweeps = _sweeps(steps + 1, slots)
    return sweeps * (steps + 1) - _reach(slots + 1, sweeps - 1) + steps


def states_held(steps: int, slots: int | None) -> list[int]:
    """For each step, how many states are alive while it is replayed, its own input among them."""
    kept, held = [0, *kept_on_the_way(0, steps, slots)], [0] * steps
    for target in reversed(range(steps)):
        kept = [each for each in kept if each <= target]
        kept += kept_on_the_way(kept[-1], target, slots and slots - len(kept) + 1)
        held[target] = len({*kept, target})
    return held


def fewest_slots(steps: int, *, sweeps: int) -> int:
    """With which no step is passed more than ``sweeps`` times, apart from its own replay."""
    return next(each for each in itertools.count(1) if _reach(each, sweeps) > steps)


def _reach(slots: int, sweeps: int) -> int:
    return comb(slots + sweeps, slots)


def _sweeps(states: int, slots: int) -> int:
    return next(each for each in itertools.count(1) if _reach(slots, each) >= states)
