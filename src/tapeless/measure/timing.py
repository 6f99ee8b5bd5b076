"""Timing steps against each other."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Timing:
    """The median and quartiles of ``runs`` turns, in seconds."""

    median: float
    lower_quartile: float
    upper_quartile: float
    runs: int


def now(device: torch.device | None = None) -> float:
    """In seconds, once ``device`` has finished its work; by default, the current accelerator."""
    if torch.accelerator.is_available() if device is None else device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def time_once(step: Callable[[], object], device: torch.device | None = None) -> float:
    start = now(device)
    step()
    return now(device) - start


def time_interleaved(
    steps: Mapping[str, Callable[[], object]],
    rounds: int,
    turn_seconds: float = 0.0,
    before_turn: Callable[[], None] = lambda: None,
    device: torch.device | None = None,
) -> dict[str, Timing]:
    """The median and quartiles of ``time_turns``."""
    turns = time_turns(steps, rounds, turn_seconds, before_turn, device)
    return {name: _summarise(seconds) for name, seconds in turns.items()}


def time_turns(
    steps: Mapping[str, Callable[[], object]],
    rounds: int,
    turn_seconds: float = 0.0,
    before_turn: Callable[[], None] = lambda: None,
    device: torch.device | None = None,
) -> dict[str, list[float]]:
    """Call the warmed-up steps in turn, so that a change in the machine's speed hits all alike.

    In each of its turns a step is called until ``turn_seconds`` have passed, and at least once.
    A turn counts once, by its median, or a quick step's many calls in quiet turns would flatter it.
    """
    names = list(steps)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        # A step inherits its predecessor's caches and heap, so the order alternates.
        for name in reversed(names) if turn % 2 else names:
            before_turn()
            seconds[name].append(_time_turn(steps[name], turn_seconds, device))
    return seconds


def _time_turn(step: Callable[[], object], left: float, device: torch.device | None) -> float:
    calls: list[float] = []
    while left >= 0:
        calls.append(time_once(step, device))
        left -= max(calls[-1], 1e-9)
    return float(np.median(calls))


def _summarise(seconds: list[float]) -> Timing:
    median, lower, upper = np.percentile(seconds, (50, 25, 75)).tolist()
    return Timing(median, lower, upper, len(seconds))
