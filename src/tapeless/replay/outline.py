"""Telling in a few microseconds that a tree of modules holds just what it held.

Most layers are nothing but modules, weights and options, and are the same in every call. They are
walked once, and their calls share that walk for as long as this finds no change.
"""

import collections
import gc
import operator
import types
import weakref
from itertools import chain
from typing import Any, Self

from torch import Tensor, nn

from tapeless import trees
from tapeless.snapshot import Place, Snapshot

_dict_of = operator.attrgetter("__dict__")
_TABLES = [name for name, table in vars(nn.Module()).items() if isinstance(table, dict)]
_tables_of = operator.itemgetter(*_TABLES)
_CONTAINERS = (dict, collections.OrderedDict, list, tuple, set, types.MethodType)
_WEAK = (weakref.ReferenceType, weakref.CallableProxyType)
_MOST_OBJECTS = 2000


class Outline:
    """It holds neither the tree nor its tensors. Keep its numbers and strings, or ``id``s recur."""

    def __init__(self, snapshot: Snapshot, shut: list[nn.Module]) -> None:
        held = [each.value for each in snapshot.holders.values()]
        modules = [each for each in held if isinstance(each, nn.Module)]
        self._others = {id(each): each for each in held if not isinstance(each, nn.Module)}
        self._objects = [each for each in self._others.values() if type(each) not in _CONTAINERS]
        self._containers = [each for each in self._others.values() if type(each) in _CONTAINERS]
        weak = [*modules, *shut, *(each for each, _ in snapshot.tensors.values())]
        self._keys = list(map(id, weak))
        self._references: list[weakref.ref[Any]] = list(map(weakref.ref, weak))
        self._count, self._identities = len(modules), self._read(modules)
        self._places = [
            (key, id(place.owner), place.name) for key, (_, place) in snapshot.tensors.items()
        ]

    @classmethod
    def of(cls, snapshot: Snapshot, shut: list[nn.Module]) -> Self | None:
        """None if the snapshot has more than modules, their tensors and plain options."""
        leads_out = any(type(each) in _WEAK for each, _ in snapshot.functions)
        if leads_out or snapshot.states or snapshot.large_arrays:
            return None
        weak = {*snapshot.tensors, *map(id, shut)}
        options: list[Any] = []
        for value, kind, contents, links in snapshot.holders.values():
            if type(kind) is trees.ModuleKind and vars(value).keys() >= set(_TABLES):
                for index in links:
                    each = contents.values[index]
                    if Place(value, contents.names[index]).is_hook():
                        return None
                    if id(each) not in weak and not isinstance(each, nn.Module):
                        options.append(each)
            elif not (kind.cls in _CONTAINERS or (kind.is_object and not kind.slots)):
                return None
        root = next(iter(snapshot.holders.values())).value
        is_inert = _are_inert(options, set(map(id, (root, *root.children()))))
        return cls(snapshot, shut) if is_inert else None

    def is_of(self, root: nn.Module) -> bool:
        return self._keys[0] == id(root)

    def has_containers(self) -> bool:
        return bool(self._others)

    def find(self) -> dict[int, Any] | None:
        """Its objects by ``id``, if they are all there and nothing has changed."""
        found: list[Any] = list(map(operator.call, self._references))
        if list(map(id, found)) != self._keys:
            return None
        if self._read(found[: self._count]) != self._identities:
            return None
        return dict(zip(self._keys, found, strict=True)) | self._others

    def tensors(self, found: dict[int, Any]) -> dict[int, tuple[Tensor, Place]]:
        return {key: (found[key], Place(found[owner], name)) for key, owner, name in self._places}

    def _read(self, modules: list[nn.Module]) -> list[int]:
        dicts = list(map(_dict_of, modules))
        tables = filter(None, chain.from_iterable(map(_tables_of, dicts)))
        # Not `gc.get_referents`, which from Python 3.13 misses the values of an object's own dict.
        dicts += (*tables, *map(_dict_of, self._objects))
        values = list(chain.from_iterable(map(dict.values, dicts)))
        values += map(type, modules)
        for each in self._containers:
            if type(each) is not types.MethodType:
                values += (each, *each, *(each.values() if isinstance(each, dict) else ()))
        return list(map(id, values))


def _are_inert(values: list[Any], modules: set[int]) -> bool:
    """Whether they lead to no tensor and none of ``modules``, which they would keep alive."""
    seen: set[int] = set()
    for value in values:  # It grows.
        kind = type(value)
        if kind in trees.ATOMS or id(value) in seen or issubclass(kind, type | types.ModuleType):
            continue
        if issubclass(kind, Tensor) or id(value) in modules or len(seen) > _MOST_OBJECTS:
            return False
        seen.add(id(value))
        if kind is not types.FunctionType:
            values += gc.get_referents(value)
        elif trees.is_a_librarys(value):
            values += [value.__closure__, value.__defaults__]
        else:  # Its globals may come to name a module.
            return False
    return True
