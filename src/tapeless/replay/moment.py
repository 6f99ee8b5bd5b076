"""A step's modules and arguments as one call found them, to which a replay is rewound.

It holds what they held, and not the objects themselves. A side loss on a module leads to the graph
and so to the tape, and Python's collector cannot follow that way: if the tape held the module,
neither would ever be freed. An object that is still there is rewound in place, and one that is
gone is made again.
"""

import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from tapeless import trees
from tapeless.replay import bytecode
from tapeless.replay.outline import Outline
from tapeless.replay.tensors import FirstCall, Habits, Watched, aliases_among, on_one_storage
from tapeless.snapshot import Place, Snapshot, State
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


class Walk:
    """What a snapshot's objects held, less the tensors' values. It uses up the snapshot.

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
        holds: bool = False,
    ) -> None:
        may_write, given = habits.findings.may_write, set(map(id, state))
        self.shut = {id(each): weakref.ref(each) for each in shut}
        snapshot.tensors = {
            key: (tensor, place)
            for key, (tensor, place) in snapshot.tensors.items()
            if key not in given
            and (not place.is_crowded or tensor.requires_grad or may_write(place.plain_name()))
        }
        self.states = list(snapshot.states.values())
        self.states += [State(a) for a, at in snapshot.large_arrays if may_write(at.plain_name())]
        self.nodes: dict[int, _Node] = {}
        known = {*snapshot.holders, *snapshot.tensors, *given, *self.shut}
        for key, (value, kind, contents, places) in snapshot.holders.items():
            values = contents.values
            links = [(index, id(values[index])) for index in places if id(values[index]) in known]
            for index, _ in links:
                values[index] = None
            self.nodes[key] = _Node(kind, contents, links, _finder(value, kind, holds))


class Moment:
    """Make it just before the call, and ``seal`` it just after.

    ``shared`` is a walk that other calls use too, with the outline of its modules.
    """

    def __init__(
        self,
        walk: Walk,
        tensors: dict[int, tuple[Tensor, Place]],
        habits: Habits,
        *,
        state: Sequence[Tensor] = (),
        is_first: bool = False,
        shared: tuple[Walk, Outline] | None = None,
    ) -> None:
        self._habits = habits
        # Weak, as a list among the options may come to hold a side loss.
        self._shared = None if shared is None else (shared[0], weakref.ref(shared[1]))
        self._nodes, self._shut, self._states = walk.nodes, walk.shut, walk.states
        self._state = tuple(map(id, state))
        self.borrowed: Container[int] = ()
        """The tensors that the call could reach, but need not have used."""
        self.tensors = {
            key: Watched(tensor, place, habits, is_first=is_first)
            for key, (tensor, place) in tensors.items()
        }
        self._first_call = FirstCall(list(self.tensors.values())) if is_first else None
        self._aliases: Sequence[list[int]] = ()

    @classmethod
    def holding(cls, snapshot: Snapshot, habits: Habits, *, is_first: bool = False) -> Self:
        """One that keeps the snapshot's objects alive."""
        read_code(snapshot, habits)
        walk = Walk(snapshot, habits, holds=True)
        return cls(walk, snapshot.tensors, habits, is_first=is_first)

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
        """A replay is to find the sizes and weights that a lazy module sets in its first call."""
        node = self._nodes[id(module)]
        then, now = node.contents.attributes(), node.kind.read(module).attributes()
        linked = {node.contents.names[index] for index, _ in node.links}
        then |= {name: value for name, value in now.items() if name not in linked}
        for _, key in node.links:
            if key in self.tensors and self.tensors[key].is_weight:
                self.tensors[key].accept_initial_values()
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
    ) -> dict[int, Any]:
        """What stands for each object, by the ``id`` that it had.

        ``state`` takes the place of the call's own. ``undos`` also undoes what follows.
        """
        tensors = {
            key: each.stand_in(undos, in_graph=in_graph) for key, each in self.tensors.items()
        }
        for keys in self._aliases:
            joined = on_one_storage([(self.tensors[key].tensor, tensors[key]) for key in keys])
            tensors.update(zip(keys, joined, strict=True))
        nodes, left_out = self._nodes, self._shut
        unchanged = self._find_unchanged(undos, tensors)
        if unchanged is not None and not nodes:
            return unchanged
        if unchanged is None and self._shared is not None:
            nodes, left_out = self._shared[0].nodes | nodes, self._shared[0].shut
        found: dict[int, Any] = {key: find() for key, find in left_out.items()}
        shut = [id(each) for each in found.values()]
        alive = {
            key: value
            for key, node in nodes.items()
            if node.find is not None and (value := node.find()) is not None
        }
        now = Snapshot()
        now.include(alive.values(), shut)
        now.states = {id(each.owner): State(each.owner) for each in self._states}
        for key, value in alive.items():
            if id(value) not in now.holders:
                now.take(value, nodes[key].kind)
        undos.append(now.restore)
        found |= dict(zip(self._state, state, strict=True)) | tensors
        for key, node in nodes.items():
            if node.kind.base is not tuple:
                found[key] = alive[key] if key in alive else _vessel(node, key, now)
        for key, node in nodes.items():
            if node.kind.base is not tuple:
                value, contents = found[key], _filled(node, nodes, found)
                holder = now.holders.get(id(value))
                if holder is None:
                    node.kind.write(value, contents)
                elif not contents.equals(holder.contents):
                    holder.kind.write(value, contents)
        for each in self._states:
            each.restore()
        return found if unchanged is None else unchanged | found

    def cut_stand_ins(self, rewound: dict[int, Any]) -> list[Tensor]:
        """Those that are cut from the graph that their tensors are in."""
        return [rewound[key] for key, each in self.tensors.items() if each.is_cut()]

    def _find_unchanged(self, undos: Undos, tensors: dict[int, Tensor]) -> dict[int, Any] | None:
        """The shared walk's objects, if they need no rewinding."""
        if self._shared is None or (outline := self._shared[1]()) is None:
            return None
        found, nodes = outline.find(), self._shared[0].nodes
        if found is None or any(found.get(key, each) is not each for key, each in tensors.items()):
            return None

        def restore() -> None:
            if outline.find() is None:
                for key, node in nodes.items():
                    if node.kind.base is not tuple:
                        node.kind.write(found[key], _filled(node, nodes, found))

        undos.append(restore)
        return found


def _filled(node: _Node, nodes: dict[int, _Node], found: dict[int, Any]) -> Contents:
    if not node.links:
        return node.contents
    values = node.contents.values.copy()
    for index, key in node.links:
        if key not in found:  # A tuple, which is made when its items are known.
            found[key] = nodes[key].kind.make(_filled(nodes[key], nodes, found))
        values[index] = found[key]
    return Contents(values, node.contents.keys, node.contents.names)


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


def read_code(snapshot: Snapshot, habits: Habits) -> None:
    classes = {holder.kind.cls for holder in snapshot.holders.values()}
    code = classes, {getattr(each, "__code__", None) for each, _ in snapshot.functions}
    if habits.code != code:
        habits.code, habits.findings = code, bytecode.scan(snapshot)
