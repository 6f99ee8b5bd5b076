"""Putting stand-ins in a module's tables for the length of a replay."""

from typing import Any

ABSENT = object()


class Swaps:
    """Tables need only ``in`` and ``[]``, which is all that a scripted module's have."""

    def __init__(self) -> None:
        self._displaced: list[tuple[Any, str, object]] = []

    def put(self, table: Any, name: str, value: object) -> None:
        self._displaced.append((table, name, get(table, name)))
        put(table, name, value)

    def undo(self) -> None:
        while self._displaced:
            put(*self._displaced.pop())


def get(table: Any, name: str) -> Any:
    return table[name] if name in table else ABSENT  # noqa: SIM401


def put(table: Any, name: str, value: object) -> None:
    if value is not ABSENT:
        table[name] = value
    elif name in table:
        del table[name]
