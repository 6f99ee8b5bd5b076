"""A step's modules and arguments as one call found them, to which a replay is rewound.

It holds what they held, and not the objects themselves. A side loss on a module leads to the graph
and so to the tape, and Python's collector cannot follow that way: if the tape held the module,
neither would ever be freed. An object that is still there is rewound in place, and one that is
gone is made again.
"""

import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from tapeless import trees
from tapeless.replay import bytecode
from tapeless.replay.tensors import FirstCall, Habits, Watched, aliases_among, on_one_storage
from tapeless.snapshot import Snapshot, State
from tapeless.trees import Contents, Kind
from tapeless.undoing import Undos

_KEPT_ARRAY_BYTES = 32 * 1024


class _Node(NamedTuple):
    kind: Kind
    contents: Contents
    links: list[tuple[int, int]]
    """Each gap among the values, and the ``id`` that its object had."""
    find: Callable[[], Any] | None
    """None if the object takes no weak reference. It is then looked for in the others."""


class Moment:
    """Make it just before the call, and ``seal`` it just after. It uses up the snapshot.

    The tensors in ``state`` and the modules in ``shut`` are not kept. With ``holds``, everything
    else is, which is for objects that nothing else would lead to.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        habits: Habits,
        *,
        state: Sequence[Tensor] = (),
        shut: Sequence[nn.Module] = (),
        is_first: bool = False,
        holds: bool = False,
    ) -> None:
        self._habits = habits
        self.borrowed: Container[int] = ()
        """The tensors that the call could reach, but need not have used."""
        self._state = [id(each) for each in state]
        self._shut = {id(each): weakref.ref(each) for each in shut}
        _read_code(snapshot, habits)
        may_write = habits.findings.may_write
        self.tensors = {
            key: Watched(tensor, place, habits, is_first=is_first)
            for key, (tensor, place) in snapshot.tensors.items()
            if key not in self._state
            and (not place.is_crowded or tensor.requires_grad or may_write(place.plain_name()))
        }
        self._first_call = FirstCall(list(self.tensors.values())) if is_first else None
        self._states = list(snapshot.states.values())
        self._states += [State(a) for a, at in snapshot.large_arrays if may_write(at.plain_name())]
        self._aliases: list[list[int]] = []
        self._nodes: dict[int, _Node] = {}
        known = {*snapshot.holders, *self.tensors, *self._state, *self._shut}
        for key, (value, kind, contents, places) in snapshot.holders.items():
            values = contents.values
            links = [(index, id(values[index])) for index in places if id(values[index]) in known]
            for index, _ in links:
                values[index] = None
            self._nodes[key] = _Node(kind, contents, links, _finder(value, kind, holds))

    def seal(self) -> None:
        if self._first_call is not None:
            self._first_call.seal()
            self._first_call = None
        for each in self.tensors.values():
            each.seal(self._habits)
        self._aliases = aliases_among(self.tensors)
        # A generator that the call left alone may be another thread's.
        self._states = [
            each
            for each in self._states
            if 0 < each.nbytes <= _KEPT_ARRAY_BYTES or each.has_changed()
        ]

    def accept_attributes(self, module: nn.Module) -> None:
        """A lazy module sets its sizes in its first call, and a replay is to find them so."""
        node = self._nodes[id(module)]
        then, now = node.contents.attributes(), node.kind.read(module).attributes()
        linked = {node.contents.names[index] for index, _ in node.links}
        then |= {name: value for name, value in now.items() if name not in linked}
        contents = Contents(list(then.values()), (), list(then))
        self._nodes[id(module)] = node._replace(contents=contents)

    def stepped_weight(self) -> str | None:
        """A weight that something other than the call has written since, if any."""
        for key, each in self.tensors.items():
            if (
                each.is_weight
                and not each.was_written
                and each.is_lost()
                and key not in self.borrowed
            ):
                return each.describe()
        return None

    def holds_any(self, snapshot: Snapshot) -> bool:
        """Whether something in it can be changed through the snapshot's objects."""
        return any(
            key in self._nodes and holder.kind.base is not tuple
            for key, holder in snapshot.holders.items()
        ) or not self.tensors.keys().isdisjoint(snapshot.tensors)

    def copies(self) -> list[Tensor]:
        return [copy for each in self.tensors.values() if (copy := each.copy()) is not None]

    def rewind(
        self, undos: Undos, state: Sequence[Tensor] = (), *, in_graph: bool = False
    ) -> "Rewound":
        """``state`` takes the place of the call's own. ``undos`` also undoes what follows."""
        found: dict[int, Any] = {key: find() for key, find in self._shut.items()}
        shut = [id(each) for each in found.values()]
        alive = {
            key: value
            for key, node in self._nodes.items()
            if node.find is not None and (value := node.find()) is not None
        }
        now = Snapshot()
        now.include(alive.values(), shut)
        rewound = {id(each.owner): State(each.owner) for each in self._states}
        now.states = rewound
        for key, value in alive.items():
            if id(value) not in now.holders:
                now.take(value, self._nodes[key].kind)
        undos.append(now.restore)
        found |= dict(zip(self._state, state, strict=True))
        for key, watched in self.tensors.items():
            found[key] = watched.stand_in(undos, in_graph=in_graph)
        for keys in self._aliases:
            joined = on_one_storage([(self.tensors[key].tensor, found[key]) for key in keys])
            found.update(zip(keys, joined, strict=True))
        for key, node in self._nodes.items():
            if node.kind.base is not tuple:
                found[key] = alive[key] if key in alive else _vessel(node, key, now)
        for key, node in self._nodes.items():
            if node.kind.base is not tuple:
                value, contents = found[key], self._filled(node, found)
                holder = now.holders.get(id(value))
                if holder is None:
                    node.kind.write(value, contents)
                elif not contents.equals(holder.contents):
                    holder.kind.write(value, contents)
        for each in self._states:
            each.restore()
        return Rewound(found, now)

    def cut_stand_ins(self, rewound: "Rewound") -> list[Tensor]:
        """Those that are cut from the graph that their tensors are in."""
        return [rewound.objects[key] for key, each in self.tensors.items() if each.is_cut()]

    def _filled(self, node: _Node, found: dict[int, Any]) -> Contents:
        if not node.links:
            return node.contents
        values = node.contents.values.copy()
        for index, key in node.links:
            if key not in found:
                of_tuple = self._nodes[key]
                found[key] = of_tuple.kind.make(self._filled(of_tuple, found))
            values[index] = found[key]
        return Contents(values, node.contents.keys, node.contents.names)


class Rewound(NamedTuple):
    objects: dict[int, Any]
    """What stands for each object, by the ``id`` that it had."""
    present: Snapshot


def _finder(value: Any, kind: Kind, holds: bool) -> Callable[[], Any] | None:
    if kind.base is tuple:
        return None
    if holds or isinstance(kind, trees.ScriptedKind):
        return lambda: value
    return weakref.ref(value) if kind.cls.__weakrefoffset__ else None


def _vessel(node: _Node, key: int, now: Snapshot) -> Any:
    """Another list or dict may have the ``id`` by now. It serves as well, and is put back."""
    holder = now.holders.get(key)
    if node.find is None and holder is not None and holder.kind.cls is node.kind.cls:
        return holder.value
    return node.kind.blank()


def _read_code(snapshot: Snapshot, habits: Habits) -> None:
    classes = {holder.kind.cls for holder in snapshot.holders.values()}
    code = classes, {getattr(each, "__code__", None) for each, _ in snapshot.functions}
    if habits.code != code:
        habits.code, habits.findings = code, bytecode.scan(snapshot)
