"""A step's weights as one call found them. They are too large to copy, so they are watched."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tapeless.replay import slots
from tapeless.replay.ambient import Undo
from tapeless.replay.step import version_of

_PLAIN = (Tensor, nn.Parameter)


class Weights:
    """Make it just before the call, and ``seal`` it just after."""

    __slots__ = ("_self_written", "_slots", "_tensors", "_trainable", "_versions")

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._slots: list[tuple[nn.Module, str]] = []
        self._tensors: list[Tensor] = []
        for module in modules:
            for name, weight in module._parameters.items():
                if weight is not None:
                    self._slots.append((module, name))
                    self._tensors.append(weight)
        self._trainable = [weight.requires_grad for weight in self._tensors]
        self._versions = list(map(version_of, self._tensors))
        self._self_written: Sequence[int] = ()

    def seal(self) -> None:
        self._self_written = self._written()

    def devices(self) -> set[torch.device]:
        return {weight.device for weight in self._tensors}

    def changed(self) -> str | None:
        """A weight that something other than the step has written since the call, if any."""
        for index in self._written():
            if index not in self._self_written:
                module, name = self._slots[index]
                return f"{type(module).__name__}.{name}"
        return None

    def apply(self) -> Undo:
        swaps = slots.Swaps()
        toggled: list[Tensor] = []
        hooks: list[tuple[Tensor, set[int]]] = []
        for index, (module, name) in enumerate(self._slots):
            weight, trainable = self._tensors[index], self._trainable[index]
            now = slots.get(module._parameters, name)
            if index in self._self_written and type(weight) in _PLAIN:
                # The replay's write goes to a copy. Verification tells if the old values mattered.
                copy = weight.detach().clone().requires_grad_(trainable)
                is_parameter = isinstance(weight, nn.Parameter)
                swaps.put(
                    module._parameters,
                    name,
                    nn.Parameter(copy, trainable) if is_parameter else copy,
                )
                continue
            if now is not weight and _was_lent(weight, now):
                swaps.put(module._parameters, name, weight)
            if weight.requires_grad != trainable:
                toggled.append(weight.requires_grad_(trainable))
            if weight._backward_hooks:
                hooks.append((weight, set(weight._backward_hooks)))

        def undo() -> None:
            swaps.undo()
            for weight in toggled:
                weight.requires_grad_(not weight.requires_grad)
            # A step that hooks its weight's gradient has done so already, in forward.
            for weight, earlier in hooks:
                table = weight._backward_hooks or {}
                for key in table.keys() - earlier:
                    del table[key]

        return undo

    def _written(self) -> Sequence[int]:
        versions = list(map(version_of, self._tensors))
        if versions == self._versions:
            return ()
        return [index for index, version in enumerate(versions) if version != self._versions[index]]


def _was_lent(then: Tensor, now: Tensor) -> bool:
    """Tell ``functional_call``'s swap of a weight from FSDP's, which must be left to FSDP."""
    return type(then) in _PLAIN and type(now) in _PLAIN and then.shape == now.shape
