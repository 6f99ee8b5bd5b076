"""Running a model on trial, and leaving it and the random generators as they were found."""

import random
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from tapeless.snapshot import Snapshot, State
from tapeless.undoing import Undos


def preserve_random_state(undos: Undos, devices: Iterable[torch.device]) -> None:
    """That of the global generators, and of those of ``devices``."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    undos += [lambda: np.random.set_state(of_numpy), lambda: random.setstate(of_python)]
    undos.append(State(torch.default_generator).restore)
    for device in devices:
        if device.type not in ("cpu", "meta"):
            module = torch.get_device_module(device)
            state = module.get_rng_state(device)
            undos.append(lambda m=module, s=state, d=device: m.set_rng_state(s, d))  # type: ignore[misc]


class Preserved:
    """``undos`` is to restore the snapshot, what its hooks collect and ``tensors``' values."""

    def __init__(self, undos: Undos, snapshot: Snapshot, tensors: Iterable[Tensor]) -> None:
        self._copies = {id(each): (each, each.detach().clone()) for each in tensors}
        hooks = Snapshot((each for each, place in snapshot.functions if place.is_hook()), code=True)
        undos += [self._restore_tensors, snapshot.restore, hooks.restore]
        preserve_random_state(undos, {each.device for each, _ in snapshot.tensors.values()})

    def is_unchanged(self, tensor: Tensor) -> bool:
        """Whether it is one of the tensors, with the values that it had."""
        return id(tensor) in self._copies and _equal(*self._copies[id(tensor)])

    def _restore_tensors(self) -> None:
        # Through `data`, which leaves the version that a pending backward checks.
        for tensor, copy in self._copies.values():
            if tensor.shape != copy.shape:
                tensor.data = copy
            elif not _equal(tensor, copy):
                tensor.data.copy_(copy)


def _equal(tensor: Tensor, copy: Tensor) -> bool:
    return tensor.layout != torch.strided or tensor.is_meta or torch.equal(tensor, copy)
