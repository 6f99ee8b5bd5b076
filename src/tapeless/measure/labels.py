"""Telling which tensors are weights, gradients and optimizer state, and whose."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from tapeless import trees
from tapeless.measure.events import Address, Kind, Label, Log, Storage


class Labeller:
    """It holds nothing of the step's strongly, or it would keep memory alive."""

    def __init__(self, log: Log, modules: Mapping[str, nn.Module]) -> None:
        self._log, self._modules = log, modules
        self._met = WeakIdKeyDictionary()
        self._owners = WeakIdKeyDictionary()
        self._parameters: dict[Address, weakref.ref[Tensor]] = {}

    def meet(self, holder: nn.Module | Optimizer | Tensor) -> None:
        """A module outside the model, an optimizer, or a leaf of the graph."""
        self._met[holder] = True

    def has_met_optimizer(self) -> bool:
        return any(isinstance(each, Optimizer) for each in self._met)

    def meet_those_with_state(self, candidates: Iterable[Any]) -> None:
        """The optimizers among them that hold state for a leaf of the step's graph."""
        leaves = {id(self._log.original(each)) for each in self._met if isinstance(each, Tensor)}
        for each in candidates:
            if issubclass(type(each), Optimizer) and not leaves.isdisjoint(map(id, each.state)):
                self.meet(each)

    def lasting(self) -> list[Label]:
        """Of all that outlives a step, and so may be older than the recording."""
        for name, module in self._modules.items():
            for weight in _own_tensors(module):
                self._owners.setdefault(weight, name)
        met = list(self._met)
        optimizers = [each for each in met if isinstance(each, Optimizer)]
        others = {id(m): m for each in met if isinstance(each, nn.Module) for m in each.modules()}
        found = [*self._owners, *(each for part in others.values() for each in _own_tensors(part))]
        found += [w for each in optimizers for group in each.param_groups for w in group["params"]]
        weights = {id(each): each for each in found}
        labels = []
        for weight in weights.values():
            own = self.of([weight], Kind.WEIGHTS, weight)
            if isinstance(weight, nn.Parameter) and weight in self._owners:
                self._parameters |= {each.storage.address: weakref.ref(weight) for each in own}
            labels += own + self._of_gradient(weight)
        leaves = (each for each in met if isinstance(each, Tensor) and id(each) not in weights)
        return labels + self.of_leaves(leaves) + self.of_state(optimizers)

    def of_saved(self, tensor: Tensor) -> list[Label]:
        return self.of([tensor], Kind.WEIGHTS if _is_parameter(tensor) else Kind.ACTIVATIONS)

    def of_leaves(self, leaves: Iterable[Tensor]) -> list[Label]:
        labels = []
        for leaf in leaves:
            labels += self.of([leaf], Kind.WEIGHTS, leaf) if _is_parameter(leaf) else []
            labels += self._of_gradient(leaf)
        return labels

    def of_state(self, optimizers: Iterable[Optimizer]) -> list[Label]:
        return [
            label
            for optimizer in optimizers
            for weight, state in list(optimizer.state.items())
            for label in self.of(trees.leaves(state), Kind.OPTIMIZER_STATE, weight)
        ]

    def of(self, tensors: Iterable[object], kind: Kind, weight: object = None) -> list[Label]:
        owner = self._owners.get(self._log.original(weight)) if isinstance(weight, Tensor) else None
        return [
            Label(storage, kind, owner)
            for tensor in tensors
            if isinstance(tensor, Tensor)
            for storage in self._log.storages(tensor)
        ]

    def without_parameters(self, tensors: Iterable[Tensor]) -> list[Storage]:
        others = (self._log.storages(each) for each in tensors if not _is_parameter(each))
        return [each for storages in others for each in storages if not self._is_aliased(each)]

    def _is_aliased(self, storage: Storage) -> bool:
        reference = self._parameters.get(storage.address)
        weight = None if reference is None else reference()
        # The weight may have moved since, and left its address to an activation.
        return weight is not None and storage in self._log.storages(weight)

    def _of_gradient(self, leaf: Tensor) -> list[Label]:
        return self.of([leaf.grad], Kind.GRADIENTS, leaf) if leaf.is_leaf else []


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]
