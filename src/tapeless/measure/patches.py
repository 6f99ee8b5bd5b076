"""Watching calls for which torch has no hook, or whose hooks would change what a step does.

A module with a hook leaves its fast path and makes torch.compile start again; a dispatch mode makes
autograd sum gradients out of place. Either would change the memory that is being measured.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from tapeless.eager import never_compiled_hook, transparent
from tapeless.errors import TapelessError

Finish = Callable[[Any], None]
"""Gets the call's result, or None if it raised."""

_ABSENT = object()
_measuring = threading.Lock()


class ProfilerBusy(TapelessError):
    pass


@contextmanager
def exclusively() -> Iterator[None]:
    if not _measuring.acquire(blocking=False):
        raise ProfilerBusy(
            "Another step is being profiled or predicted, and a process can measure only one at a "
            "time. Call this outside that step, or after it."
        )
    try:
        yield
    finally:
        _measuring.release()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    earlier = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if earlier is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)


def watched(
    owner: object, name: str, begin: Callable[..., Finish | None]
) -> AbstractContextManager[None]:
    """Show ``begin`` the arguments of each call, and what it returns the result."""
    original = getattr(owner, name)

    @transparent
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (finish := _eagerly(begin, args, kwargs)) is None:
            return original(*args, **kwargs)
        result = None
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            _eagerly(finish, (result,), {})

    return replaced(owner, name, call)


@never_compiled_hook
def _eagerly(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)
