"""The objects that a step can reach through its closure, its globals and their attributes."""

import contextlib
import functools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tapeless.measure.containers import MUTABLE, contents_of

_TORCH_STATE = (
    nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)
_PLAIN_DATA = (*MUTABLE, tuple, types.SimpleNamespace)
_LEAVES = (type, types.ModuleType, str, bytes, int, float, types.NoneType)
# The user's other objects can hold a whole data set, so the walk through those is bounded.
_MOST_OBJECTS = 50_000
_LONGEST_CONTAINER = 5_000


class Globals:
    """A module's variables, of which a function leads only to those that it names."""

    def __init__(self, function: types.FunctionType) -> None:
        self.variables = function.__globals__


def reach(root: object) -> Iterator[tuple[Any, bool]]:
    """Each object, nearest first, and whether it is part of a module, optimizer or the like."""
    pending: deque[tuple[Any, bool]] = deque([(root, False)])
    # Holding them keeps their ids from being reused.
    seen: dict[tuple[int, bool], Any] = {}
    others = 0
    while pending:
        value, is_held_by_torch = pending.popleft()
        is_torch = _is(value, _TORCH_STATE) or (is_held_by_torch and _is(value, _PLAIN_DATA))
        if _is(value, _LEAVES) or (id(value), is_torch) in seen:
            continue
        seen[id(value), is_torch] = value
        if not is_torch:
            others += 1
            if others > _MOST_OBJECTS or (
                _is(value, (*MUTABLE, tuple)) and len(value) > _LONGEST_CONTAINER
            ):
                continue
        yield value, is_torch
        pending += ((each, is_torch) for each in _held_by(value))


def _is(value: object, kinds: Any) -> bool:
    """Unlike ``isinstance``, this wakes no proxy or lazy object."""
    return issubclass(type(value), kinds)


def _held_by(value: Any) -> list[Any]:
    if _is(value, (*MUTABLE, tuple)):
        return contents_of(value)
    if _is(value, types.FunctionType):
        named = (value.__globals__.get(name) for name in _names(value.__code__))
        return [Globals(value), *named, value.__closure__, value.__defaults__, value.__kwdefaults__]
    if _is(value, types.MethodType):
        return [value.__self__, value.__func__]
    if _is(value, functools.partial):
        return [value.func, value.args, value.keywords]
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        if _is(value, types.CellType):
            return [value.cell_contents]
        if not _is(value, Globals):
            return [object.__getattribute__(value, "__dict__")]
    return []


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
