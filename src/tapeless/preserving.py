"""Running a model on trial, and leaving it and the random generators as they were found."""

import functools
import random
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from tapeless import torch_private
from tapeless.eager import uncompiled
from tapeless.snapshot import Snapshot, State
from tapeless.trees import tensors_in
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

    def copy_on_write(self, undos: Undos, tensors: Iterable[Tensor]) -> None:
        """Also restores these, but copies one only when an operator is about to write to it."""
        by_storage = defaultdict[UntypedStorage, list[Tensor]](list)
        for each in tensors:
            by_storage[each.untyped_storage()].append(alias := each.detach())
            undos.append(functools.partial(_point_back, each, alias))

        def copy_written(operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
            # Batch normalisation's schemas do not say what it writes.
            is_frank = "batch_norm" not in operator.name()
            written = torch_private.written_by(operator, args, kwargs) if is_frank else args
            for target in tensors_in(written):
                if type(target) is Tensor and target.layout == torch.strided:
                    for each in by_storage.pop(target.untyped_storage(), ()):
                        self._copies[id(each)] = each, each.clone()

        if by_storage:
            stack = ExitStack()
            undos.append(stack.close)
            stack.enter_context(uncompiled())
            stack.enter_context(torch_private.before_each_operator(copy_written))

    def is_unchanged(self, tensor: Tensor) -> bool:
        """Whether it is one of the tensors, with the values that it had."""
        return id(tensor) in self._copies and _equal(*self._copies[id(tensor)])

    def _restore_tensors(self) -> None:
        # Through `data`, which leaves the version that a pending backward checks.
        for tensor, copy in self._copies.values():
            if (tensor.shape, tensor.dtype) != (copy.shape, copy.dtype):
                tensor.data = copy
            elif not _equal(tensor, copy):
                tensor.data.copy_(copy)


def _point_back(tensor: Tensor, alias: Tensor) -> None:
    if tensor.untyped_storage() is not alias.untyped_storage() or tensor.shape != alias.shape:
        tensor.data = alias


def _equal(tensor: Tensor, copy: Tensor) -> bool:
    return tensor.layout != torch.strided or tensor.is_meta or torch.equal(tensor, copy)
