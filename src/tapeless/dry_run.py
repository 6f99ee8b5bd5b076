"""Lets our layers make their usual allocations on tensors that have no values, for ``predict``.

During a dry run the native kernels are idle, every address is zero, and a test of values is taken
to come out as it does in a healthy step.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor


class _State(threading.local):
    def __init__(self) -> None:
        self.is_active = False


state = _State()


@contextmanager
def active() -> Iterator[None]:
    state.is_active = True
    try:
        yield
    finally:
        state.is_active = False


def ever(trouble: Tensor) -> bool:
    """Whether any entry is true. In a dry run, none is."""
    return not state.is_active and bool(trouble.any())
