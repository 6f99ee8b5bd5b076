"""A module's modes, buffers and weights as one call found them."""

import operator
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from tapeless.replay.ambient import Undo
from tapeless.replay.buffers import BufferSnapshot
from tapeless.replay.step import version_of

_ABSENT = object()


class ModuleState:
    """Make it just before the call, and ``seal`` it just after."""

    __slots__ = (
        "_buffer_slots",
        "_buffers",
        "_modes",
        "_modules",
        "_versions",
        "_weight_slots",
        "_weights",
    )

    def __init__(self, root: nn.Module) -> None:
        self._modules = list(root.modules())
        self._modes = [module.training for module in self._modules]
        self._weight_slots: list[tuple[nn.Module, str]] = []
        self._weights: list[Tensor] = []
        self._versions: list[int] = []
        self._buffer_slots: list[tuple[nn.Module, str, Tensor | None]] = []
        self._buffers: dict[int, BufferSnapshot] = {}
        for module in self._modules:
            for name, weight in module._parameters.items():
                if weight is not None:
                    self._weight_slots.append((module, name))
                    self._weights.append(weight)
            for name, buffer in module._buffers.items():
                self._buffer_slots.append((module, name, buffer))
                if buffer is not None and id(buffer) not in self._buffers:
                    self._buffers[id(buffer)] = BufferSnapshot(buffer, module.training)

    def seal(self) -> None:
        self._versions = list(map(version_of, self._weights))
        for snapshot in self._buffers.values():
            snapshot.seal()

    def devices(self) -> set[torch.device]:
        buffers = (snapshot.buffer for snapshot in self._buffers.values())
        return {tensor.device for tensor in (*self._weights, *buffers)}

    def copies(self) -> Iterator[Tensor]:
        return (each.copy for each in self._buffers.values() if each.copy is not None)

    def changed_weight(self) -> str | None:
        """A weight that has been written since the call, if any has."""
        for index, weight in enumerate(self._weights):
            if version_of(weight) != self._versions[index]:
                module, name = self._weight_slots[index]
                return f"{type(module).__name__}.{name}"
        return None

    def apply(self) -> Undo:
        """Rewind the module for one more call. The result undoes that, and the call's changes."""
        stand_ins = {key: snapshot.stand_in() for key, snapshot in self._buffers.items()}
        swaps: list[tuple[MutableMapping[str, Any], str, object]] = [
            (module._buffers, name, stand_ins.get(id(buffer)))
            for module, name, buffer in self._buffer_slots
        ]
        for module, training in zip(self._modules, self._modes, strict=True):
            if module.training != training:
                swaps.append((vars(module), "training", training))
        for (module, name), weight in zip(self._weight_slots, self._weights, strict=True):
            now = module._parameters.get(name)
            if now is not weight and _was_lent(weight, now):
                swaps.append((module._parameters, name, weight))
        displaced = [(slots, name, slots.get(name, _ABSENT)) for slots, name, _ in swaps]
        for swap in swaps:
            _put(*swap)
        attributes = [vars(module).copy() for module in self._modules]

        def undo() -> None:
            for module, before in zip(self._modules, attributes, strict=True):
                _restore_graph_attributes(vars(module), before)
            for swap in displaced:
                _put(*swap)

        return undo


def _was_lent(then: Tensor, now: Tensor | None) -> bool:
    """Tell ``functional_call``'s swap of a weight from FSDP's, which must be left to FSDP."""
    plain = (Tensor, nn.Parameter)
    return (
        now is not None and type(then) in plain and type(now) in plain and then.shape == now.shape
    )


def _put(slots: MutableMapping[str, Any], name: str, value: object) -> None:
    if value is _ABSENT:
        slots.pop(name, None)
    else:
        slots[name] = value


def _restore_graph_attributes(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    """A side loss must stay the one from forward; the replay's belongs to a throwaway graph.

    Other attributes stay as the replay set them: a cache and its key must change together.
    """
    if len(attributes) == len(before) and all(
        map(operator.is_, attributes.values(), before.values())
    ):
        return
    for name, value in list(attributes.items()):
        earlier = before.get(name, _ABSENT)
        if value is not earlier and isinstance(value, Tensor) and value.requires_grad:
            _put(attributes, name, earlier)
