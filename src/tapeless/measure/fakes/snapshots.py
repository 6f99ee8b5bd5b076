"""Undoing what a fake step did to Python's objects.

Modules, optimizers, schedulers and scalers are put back whole. Any other variable or container is
put back only where it holds a stand-in: rewinding a data loader's counters would break it.
"""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tapeless.measure import containers
from tapeless.measure.fakes.twins import Twins
from tapeless.measure.fakes.unknown import Unknown
from tapeless.measure.reach import TORCH_STATE, Globals, is_a_librarys, reach

_ABSENT = object()
_SEARCHED_OBJECTS = 1000


class Snapshots:
    def __init__(self, twins: Twins, reached: Iterable[tuple[Any, bool]]) -> None:
        self._twins = twins
        self._covered = WeakIdKeyDictionary()
        self._first = self._take(reached)
        # Weakly, or a module or an optimizer that the step makes would outlive its call.
        self._later = WeakIdKeyDictionary()

    def covers(self, owner: object) -> bool:
        return owner in self._covered

    def include(self, owner: object) -> None:
        """For one that the walk from the step did not find."""
        if not self.covers(owner):
            self._later[owner] = self._take(pair for pair in reach(owner) if pair[1])

    def restore(self) -> None:
        # Of two snapshots of one container, the earlier must have the last word.
        for undos in (*reversed(list(self._later.values())), self._first):
            for undo in undos:
                undo()
        self._later.clear()

    def _take(self, reached: Iterable[tuple[Any, bool]]) -> list[Callable[[], None]]:
        undos: dict[tuple[int, bool], Callable[[], None]] = {}
        for value, is_torch in reached:
            kind = type(value)
            if kind is Globals:
                value, kind = value.variables, dict
            if (key := (id(value), is_torch)) in undos:
                continue
            if issubclass(kind, TORCH_STATE):
                self._covered[value] = True
            elif issubclass(kind, containers.MUTABLE):
                undo = containers.restore if is_torch else self._clean
                undos[key] = functools.partial(undo, value, containers.contents_of(value))
            elif issubclass(kind, type) and not is_a_librarys(value):
                undos[key] = functools.partial(self._clean_class, value, dict(vars(value)))
            elif kind is types.CellType:
                undos[key] = functools.partial(self._clean_cell, value, _cell_contents(value))
        return list(undos.values())

    def _clean(self, container: Any, contents: list[Any]) -> None:
        if not containers.has_changed(container, contents):
            return
        if not isinstance(container, dict):
            earlier = set(map(id, contents))
            if any(id(item) not in earlier and self._is_spoiled(item) for item in container):
                containers.restore(container, contents)
            return
        before = containers.as_dict(contents)
        for key, value in list(container.items()):
            if value is before.get(key, _ABSENT) or not self._is_spoiled(value):
                continue
            if key in before:
                container[key] = before[key]
            else:
                del container[key]

    def _clean_class(self, kind: type, before: dict[str, Any]) -> None:
        for name, value in list(vars(kind).items()):
            if value is not before.get(name, _ABSENT) and self._is_spoiled(value):
                delattr(kind, name)
                if name in before:
                    setattr(kind, name, before[name])

    def _clean_cell(self, cell: types.CellType, before: object) -> None:
        now = _cell_contents(cell)
        if now is not before and self._is_spoiled(now):
            if before is _ABSENT:
                del cell.cell_contents
            else:
                cell.cell_contents = before

    def _is_spoiled(self, value: object) -> bool:
        return holds_stand_in(value, self._twins)


def holds_stand_in(value: object, twins: Twins) -> bool:
    return any(
        type(each) is Unknown or (issubclass(type(each), Tensor) and twins.has_made(each))
        for each, _ in itertools.islice(reach(value), _SEARCHED_OBJECTS)
    )


def _cell_contents(cell: types.CellType) -> object:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return _ABSENT
