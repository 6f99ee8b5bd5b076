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
def active(is_active: bool = True) -> Iterator[None]:
    earlier, state.is_active = state.is_active, is_active
    try:
        yield
    finally:
        state.is_active = earlier


def ever(trouble: Tensor) -> bool:
    """Whether any entry is true. In a dry run, none is."""
    return not state.is_active and bool(trouble.any())
