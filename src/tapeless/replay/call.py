"""One call of a step under ``Recompute``: a record for each tile, and what its outputs were."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tapeless.errors import ReplayError
from tapeless.ops import stream
from tapeless.replay import tiles
from tapeless.replay.ambient import Settings
from tapeless.replay.parking import Layout
from tapeless.replay.record import OTHER_OUTPUT, Record
from tapeless.replay.saved import next_node_number, rebuild_on_arrival
from tapeless.replay.step import Step
from tapeless.replay.verification import Verifier


class Tiling(NamedTuple):
    sizes: list[int]
    shared: Sequence[bool]
    """For each output tensor, whether it has no batch, so that every tile gives the same."""


def tensors_of(output: object) -> list[Tensor]:
    if type(output) is Tensor:
        return [output]
    return [each for each in tree_leaves(output) if isinstance(each, Tensor)]


def storages(value: object) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in tensors_of(value) if each.layout == torch.strided]


class Call:
    def __init__(
        self, name: str, tiling: Tiling | None, watch: Callable[[Step], Step] | None
    ) -> None:
        self.name = name
        self._watch = watch
        self._tiling = tiling
        self._records: list[Record] = []
        self._digests: list[list[tuple[torch.Size, stream.Digest]]] = []
        # For each tile, by output: the index of the state's tensor that it merely passes on.
        self._passed_on: list[dict[int, int]] = []
        self._layouts: list[Layout] = []

    def run(
        self,
        step: Step,
        state: Sequence[Tensor],
        rebuild: Callable[[int, int], None],
        index: int,
        verifier: Verifier,
    ) -> Any:
        """The first call. Autograd calls ``rebuild(index, tile)`` for a tile's saved tensors."""
        settings = Settings.for_steps(state[0].device)
        inputs: list[tiles.Inputs] = [(state, step.kwargs)]
        if self._tiling is not None:
            inputs = tiles.cut(state, step.kwargs, self._tiling.sizes)
        pieces = []
        for tile, (own, kwargs) in enumerate(inputs):
            call, first_node = step.with_arguments(kwargs), next_node_number()
            call = call if self._watch is None else self._watch(call)
            record = Record(call, settings, stream.backend_for(state[0]), verifier)
            with settings.applied():
                output = record.run(call, own, functools.partial(rebuild, index, tile))
            pieces.append(tensors := tensors_of(output))
            require_plain(self.name, tensors)
            places = {id(each): place for place, each in enumerate(own)}
            self._passed_on.append(
                {i: places[id(t)] for i, t in enumerate(tensors) if id(t) in places}
            )
            self._records.append(record)
            self._digests.append(self._digest(tensors, tile))
            for tensor in tensors:
                rebuild_on_arrival(tensor, first_node, rebuild, index, tile)
        joined = self._join(pieces, state)
        self._layouts = list(map(Layout.of, joined))
        return output if self._tiling is None else _with_tensors(output, joined)

    def fill(self, state: Sequence[Tensor], tile: int) -> None:
        self._replay(self._cut(state)[tile], tile, fill=True)

    def empty(self, tile: int) -> None:
        self._records[tile].empty_handles()

    def advance(self, state: Sequence[Tensor]) -> list[Tensor]:
        """The output's tensors, from a replay that keeps nothing else."""
        pieces = [self._replay(own, tile, fill=False) for tile, own in enumerate(self._cut(state))]
        return self._join(pieces, state)

    def allocate(self, state: Sequence[Tensor]) -> list[Tensor]:
        """What ``advance`` would return, without values."""
        passed_on = self._passed_on_by_all()
        return [
            state[passed_on[index]] if index in passed_on else layout.empty()
            for index, layout in enumerate(self._layouts)
        ]

    def allocates_like(self, other: "Call") -> bool:
        mine, theirs = ([each.saved_sizes() for each in call._records] for call in (self, other))
        return (self._layouts, mine) == (other._layouts, theirs)

    def is_wanted(self) -> bool:
        return any(record.is_wanted() for record in self._records)

    def _cut(self, state: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        if self._tiling is None:
            return [state]
        return [own for own, _ in tiles.cut(state, {}, self._tiling.sizes)]

    def _replay(self, state: Sequence[Tensor], tile: int, *, fill: bool) -> list[Tensor]:
        record = self._records[tile]

        def verify(output: object) -> list[Tensor]:
            tensors = tensors_of(output)
            found, first = self._digest(tensors, tile), self._digests[tile]
            if [shape for shape, _ in found] != [shape for shape, _ in first]:
                raise record.mismatch(OTHER_OUTPUT)
            for (_, digest), (_, expected) in zip(found, first, strict=True):
                record.require_equal(digest, expected, OTHER_OUTPUT)
            return [each.detach() for each in tensors]

        return record.replay(state, verify, fill=fill)

    def _digest(
        self, tensors: Sequence[Tensor], tile: int
    ) -> list[tuple[torch.Size, stream.Digest]]:
        passed_on = self._passed_on[tile]
        return [
            (each.shape, 0 if index in passed_on else _digest_of(each))
            for index, each in enumerate(tensors)
        ]

    def _passed_on_by_all(self) -> dict[int, int]:
        first, *others = self._passed_on
        return {i: place for i, place in first.items() if all(o.get(i) == place for o in others)}

    def _join(self, pieces: list[list[Tensor]], state: Sequence[Tensor]) -> list[Tensor]:
        if self._tiling is None:
            return pieces[0]
        shapes = {tuple(each.shape[1:] for each in piece) for piece in pieces}
        if len(shapes) > 1 or len(pieces[0]) != len(self._tiling.shared):
            raise ReplayError(
                f"{self.name} gave outputs of different shapes for different tiles, so its samples "
                "interact. Pass tiles=1."
            )
        joined, passed_on = [], self._passed_on_by_all()
        for index, (shared, *parts) in enumerate(zip(self._tiling.shared, *pieces, strict=True)):
            if index in passed_on:
                joined.append(state[passed_on[index]])
            else:
                joined.append(parts[0] if shared else torch.cat(parts))
        return joined


def require_plain(name: str, tensors: Sequence[Tensor]) -> None:
    for each in tensors:
        is_foreign = type(each).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if (
            each.layout != torch.strided
            or each.is_nested
            or (is_foreign and stream.has_values(each))
        ):
            raise TypeError(
                f"{name} takes or returns a sparse or nested tensor, or a subclass such as "
                "DTensor, whose replay Recompute() cannot verify. Pass plain tensors between "
                "layers, or memory=Store()."
            )


def _digest_of(tensor: Tensor) -> stream.Digest:
    return stream.digest(tensor, stream.backend_for(tensor))


def _with_tensors(output: object, tensors: list[Tensor]) -> Any:
    values, structure = tree_flatten(output)
    supply = iter(tensors)
    return tree_unflatten([next(supply) if isinstance(v, Tensor) else v for v in values], structure)
