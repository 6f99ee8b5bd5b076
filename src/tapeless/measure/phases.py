"""The time that a step spends in forward, in backward and after it."""

import threading
from collections.abc import Callable, Mapping

from tapeless.measure import backward, timing
from tapeless.measure.patches import Finish


class _Stopwatch:
    """A step that notes, for each call, the shares of its time before and in backward passes."""

    def __init__(self, step: Callable[[], object]) -> None:
        self._step = step
        self._thread = threading.get_ident()
        self._is_in_backward = False
        self.shares: list[tuple[float, float]] = []

    def __call__(self) -> None:
        self._backward_seconds = 0.0
        self._last_end: float | None = None
        with backward.watching_backward(self._begin):
            start = timing.now()
            backward.run(self._step)
            end = timing.now()
        seconds = max(end - start, 1e-9)
        forward = (self._last_end or end) - start - self._backward_seconds
        self.shares.append((forward / seconds, self._backward_seconds / seconds))

    def _begin(self, call: backward.Backward) -> Finish | None:
        is_ours = threading.get_ident() == self._thread
        if not is_ours or self._is_in_backward or call.is_part_of_forward():
            return None
        self._is_in_backward, start = True, timing.now()

        def finish(_: object) -> None:
            self._is_in_backward, self._last_end = False, timing.now()
            self._backward_seconds += self._last_end - start

        return finish


def time_phases(
    steps: Mapping[str, Callable[[], object]], rounds: int
) -> dict[str, dict[str, float]]:
    """For each step, the time fields of a ``Profile``. The steps take turns."""
    watches = {name: _Stopwatch(step) for name, step in steps.items()}
    found = {}
    for name, turns in timing.time_turns(watches, rounds).items():
        # The parts of one call, so that they add up.
        middle = sorted(range(rounds), key=turns.__getitem__)[rounds // 2]
        seconds, (forward, backwards) = turns[middle], watches[name].shares[middle]
        found[name] = {
            "seconds": seconds,
            "forward_seconds": forward * seconds,
            "backward_seconds": backwards * seconds,
            "update_seconds": max(0.0, 1 - forward - backwards) * seconds,
        }
    return found
