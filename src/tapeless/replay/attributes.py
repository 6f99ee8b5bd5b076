"""Shielding a module's plain attributes from a replay, where that is safe.

A side loss must stay the one from forward, and a small accumulator must not be added to twice.
Whatever else a replay assigns stays assigned: a cache and its key must change together.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tapeless.replay import slots
from tapeless.replay.ambient import Undo

_SMALL_ELEMENTS = 8192


def shield(modules: Sequence[nn.Module]) -> Undo:
    tables = [vars(module) for module in modules]
    originals = [table.copy() for table in tables]
    stand_ins: dict[int, Tensor] = {}
    for table in tables:
        if Tensor in map(type, table.values()):
            for name, value in table.items():
                if _is_small(value):
                    table[name] = stand_ins.setdefault(id(value), _copy(value))

    def undo() -> None:
        for table, before in zip(tables, originals, strict=True):
            if len(table) != len(before) or any(
                map(operator.is_not, table.values(), before.values())
            ):
                _restore(table, before, stand_ins)

    return undo


def _is_small(value: Any) -> bool:
    return (
        type(value) is Tensor
        and value.layout == torch.strided
        and value.numel() <= _SMALL_ELEMENTS
        and not value.is_nested
    )


def _copy(tensor: Tensor) -> Tensor:
    # Cloned last, because a leaf that requires a gradient cannot be added to in place.
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _restore(table: dict[str, Any], before: dict[str, Any], stand_ins: dict[int, Tensor]) -> None:
    for name, value in list(table.items()):
        original = slots.get(before, name)
        if isinstance(value, Tensor) and (
            value.requires_grad or value is stand_ins.get(id(original))
        ):
            slots.put(table, name, original)
