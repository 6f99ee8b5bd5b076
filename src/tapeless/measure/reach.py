"""The objects that a step can reach through its closure, its globals and their attributes."""

import contextlib
import functools
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tapeless.measure.containers import MUTABLE, contents_of

TORCH_STATE = (
    nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)
_PLAIN_DATA = (*MUTABLE, tuple, types.SimpleNamespace)
_LEAVES = (types.ModuleType, str, bytes, int, float, types.NoneType)
_PLAIN_LEAVES = {*_LEAVES, bool}
_LIBRARIES = ("accelerate", "numpy", "peft", "tapeless", "torch", "transformers")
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
        is_torch = _is(value, TORCH_STATE) or (is_held_by_torch and _is(value, _PLAIN_DATA))
        if _is(value, _LEAVES) or (id(value), is_torch) in seen:
            continue
        seen[id(value), is_torch] = value
        others += not is_torch
        if is_torch or others <= _MOST_OBJECTS:
            yield value, is_torch
            is_long = _is(value, (*MUTABLE, tuple)) and len(value) > _LONGEST_CONTAINER
            if is_torch or not is_long:
                pending += [(v, is_torch) for v in _held_by(value) if type(v) not in _PLAIN_LEAVES]


def _is(value: object, kinds: Any) -> bool:
    """Unlike ``isinstance``, this wakes no proxy or lazy object."""
    return issubclass(type(value), kinds)


def _held_by(value: Any) -> list[Any]:
    if _is(value, (*MUTABLE, tuple)):
        return contents_of(value)
    if _is(value, types.FunctionType):
        names = set(_names(value.__code__))
        named = [value.__globals__.get(name) for name in names]
        modules = [vars(each) for each in named if type(each) is types.ModuleType]
        named += [each[name] for each in modules for name in names & each.keys()]
        return [Globals(value), *named, value.__closure__, value.__defaults__, value.__kwdefaults__]
    if _is(value, type):
        # Methods lead to the globals that they use. A library's would lead to all of the library.
        own = [each for each in value.__mro__ if not is_a_librarys(each)]
        return [member for each in own for member in vars(each).values()]
    if _is(value, types.MethodType):
        return [value.__self__, value.__func__]
    if _is(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if _is(value, types.CellType):
        with contextlib.suppress(ValueError):  # It is empty.
            return [value.cell_contents]
    if _is(value, (Globals, types.CellType)):
        return []
    held: list[Any] = [type(value)]
    with contextlib.suppress(AttributeError, TypeError):
        held.append(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    held.append(slot.__get__(value))
    return held


def is_a_librarys(kind: type) -> bool:
    package = str(vars(kind).get("__module__", "builtins")).partition(".")[0]
    return package in sys.stdlib_module_names or package in _LIBRARIES


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
