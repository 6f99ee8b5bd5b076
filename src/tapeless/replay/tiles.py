"""Cutting a step's inputs along the batch, dimension 0."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from tapeless.replay.containers import map_contents

Inputs = tuple[Sequence[Tensor], Mapping[str, Any]]
"""A state and keyword arguments."""


def batch_size(state: Sequence[Tensor]) -> int:
    return len(state[0]) if state[0].ndim else 1


def has_batch(value: object, batch: int) -> bool:
    """A guess from the size, which ``independence`` puts to the test."""
    if not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
        return False
    return value.shape[:1] == (batch,)


def sizes_for(batch: int, tiles: int) -> list[int]:
    tiles = min(tiles, batch)
    return [(batch + index) // tiles for index in range(tiles)]


def cut(state: Sequence[Tensor], kwargs: Mapping[str, Any], sizes: list[int]) -> list[Inputs]:
    batch = batch_size(state)
    pieces: dict[int, Sequence[Tensor]] = {}

    def tile(index: int) -> Inputs:
        def piece(value: Any) -> Any:
            if not has_batch(value, batch):
                return value
            # One split, whose backward joins the gradients once; slices would each pad theirs.
            if id(value) not in pieces:
                pieces[id(value)] = value.split(sizes)
            return pieces[id(value)][index]

        inputs: Inputs = map_contents((tuple(state), dict(kwargs)), piece)
        return inputs

    return [tile(index) for index in range(len(sizes))]
