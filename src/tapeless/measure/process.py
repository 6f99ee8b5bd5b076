"""How far a step raises the process's resident memory."""

import threading
from collections.abc import Callable

from tapeless import heap

_SAMPLE_SECONDS = 0.001


def growth_bytes(step: Callable[[], object]) -> int:
    """Call ``step`` once, from a heap without spare pages, sampling resident memory meanwhile."""
    heap.release_free_pages()
    before = highest = heap.resident_bytes()
    finished = threading.Event()

    def sample() -> None:
        nonlocal highest
        while not finished.wait(_SAMPLE_SECONDS):
            highest = max(highest, heap.resident_bytes())

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        step()
    finally:
        finished.set()
        sampler.join()
    return max(highest, heap.resident_bytes()) - before
