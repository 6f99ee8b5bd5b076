"""Copying the containers of a call's arguments, and listing what is in them."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import nn


def map_leaves(value: Any, visit: Callable[[Any], Any]) -> Any:
    """A copy of plain lists, tuples and dicts, with all else replaced by ``visit``'s result."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, visit) for item in value)
    if type(value) is dict:
        return {key: map_leaves(item, visit) for key, item in value.items()}
    return visit(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, found.append)
    return found


def map_contents(value: Any, visit: Callable[[Any], Any], within: tuple[int, ...] = ()) -> Any:
    """``map_leaves`` that also copies dataclasses and namespaces, except those it is ``within``."""

    def open_or_visit(leaf: Any) -> Any:
        kind: Any = type(leaf)
        if not _is_record(kind) or id(leaf) in within:
            return visit(leaf)
        twin = kind.__new__(kind)
        for name, item in _attributes(leaf).items():
            object.__setattr__(twin, name, map_contents(item, visit, (*within, id(leaf))))
        return twin

    return map_leaves(value, open_or_visit)


def contents(value: Any) -> list[Any]:
    found: list[Any] = []
    map_contents(value, found.append)
    return found


def _is_record(kind: Any) -> bool:
    """Whether an instance's attributes are all that there is to it."""
    return kind is SimpleNamespace or (
        hasattr(kind, "__dataclass_fields__")
        and kind.__new__ is object.__new__
        and not (issubclass(kind, nn.Module) or hasattr(kind, "__del__"))
    )


def _attributes(record: object) -> dict[str, Any]:
    state: Any = object.__getstate__(record)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}
