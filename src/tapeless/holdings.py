"""Lets a profiler count tensors that are kept for backward outside autograd's saved tensors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

Listener = Callable[[Tensor], object]

_listener: ContextVar[Listener | None] = ContextVar("tapeless_holdings", default=None)


def declare(tensors: Iterable[Tensor]) -> list[object]:
    """Return receipts, which the holder keeps for as long as it keeps the tensors."""
    listener = _listener.get()
    return [] if listener is None else [listener(tensor) for tensor in tensors]


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
