"""Fingerprints that are still on a device."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Rows = NDArray[np.float64]
"""One for each tensor."""

_NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64, torch.int32: np.int32}


class Pending(NamedTuple):
    tensors: Sequence[Tensor]
    finish: Callable[..., Rows]
    """Gets an array for each."""
    batched_on: Sequence[torch.device] = ()
    """The devices whose rows are from ``batched.py``."""


Table = Rows | Pending


def read(tables: Sequence[Table]) -> list[Rows]:
    """On the host. This waits once, for all that are pending."""
    return _finished(tables, _on_host(_waiting(tables)))


def joined(tables: Sequence[Table], order: Sequence[int]) -> Table:
    """``order`` has the place of each of their rows. Narrower ones are filled with zeros."""

    def finish(*arrays: NDArray[Any]) -> Rows:
        parts = _finished(tables, arrays)
        rows = np.zeros((len(order), max(each.shape[1] for each in parts)))
        for place, row in zip(order, (row for part in parts for row in part), strict=True):
            rows[place, : len(row)] = row
        return rows

    devices = [d for each in tables if isinstance(each, Pending) for d in each.batched_on]
    return Pending(_waiting(tables), finish, devices)


def _waiting(tables: Sequence[Table]) -> list[Tensor]:
    return [each for table in tables if isinstance(table, Pending) for each in table.tensors]


def _finished(tables: Sequence[Table], arrays: Sequence[NDArray[Any]]) -> list[Rows]:
    supply = iter(arrays)
    return [
        each.finish(*(next(supply) for _ in each.tensors)) if isinstance(each, Pending) else each
        for each in tables
    ]


def _on_host(tensors: list[Tensor]) -> list[NDArray[Any]]:
    if not tensors:
        return []
    # Like ones are joined as they are, so that no operator runs for each.
    kinds = defaultdict[tuple[Any, ...], list[int]](list)
    for index, each in enumerate(tensors):
        kinds[each.dtype, each.device, each.shape[1:]].append(index)
    stacks = [torch.cat([tensors[index] for index in kind]) for kind in kinds.values()]
    words = [each.flatten().view(torch.int32).to(stacks[0].device) for each in stacks]
    data = np.array(torch.cat(words).tolist(), np.int32)
    arrays, start = {}, 0
    for index in (index for kind in kinds.values() for index in kind):
        each = tensors[index]
        stop = start + each.nbytes // data.itemsize
        arrays[index] = data[start:stop].view(_NUMPY_TYPES[each.dtype]).reshape(each.shape)
        start = stop
    return [arrays[index] for index in range(len(tensors))]
