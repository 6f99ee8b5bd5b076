"""How backward gets the earlier states back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tapeless.backends import selection
from tapeless.errors import ReplayError
from tapeless.ops.stream import has_values
from tapeless.replay.eager import is_capturing_graph, never_compiled
from tapeless.replay.fragmentation import HeapWatch
from tapeless.replay.half import Half
from tapeless.replay.step import Step
from tapeless.replay.tape import Tape


class Strategy(ABC):
    @abstractmethod
    def _couple(self, steps: Sequence[Step], halves: Sequence[Tensor]) -> list[Tensor]:
        """Add the steps' terms to the two halves in turn, starting with the first half.

        Each step reads the half that it does not add to.
        """


@dataclass(frozen=True)
class Store(Strategy):
    """Keep every activation, as plain autograd does. Memory grows with depth; nothing is rerun."""

    def _couple(self, steps: Sequence[Step], halves: Sequence[Tensor]) -> list[Tensor]:
        # Copies keep the caller's tensor safe from a branch that works in place.
        state = [each.clone() for each in halves]
        for index, step in enumerate(steps):
            state[index % 2] = state[index % 2] + step(state[1 - index % 2])
        return state


@dataclass(frozen=True)
class Invert(Strategy):
    """Keep only the last state, and rebuild the others by running the steps backwards, exactly.

    Activation memory is flat in depth, for one more forward pass of each step. A replay that
    differs from the first run raises ``ReplayError``.
    """

    def _couple(self, steps: Sequence[Step], halves: Sequence[Tensor]) -> list[Tensor]:
        if not torch.is_grad_enabled() and (torch.compiler.is_compiling() or _in_transform()):
            # Nothing will be rebuilt, and plain additions can be fused and batched.
            return Store()._couple(steps, halves)
        if is_capturing_graph():
            return Store()._couple(steps, halves)
        return _invert(steps, halves)


def _in_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


@never_compiled
def _invert(steps: Sequence[Step], halves: Sequence[Tensor]) -> list[Tensor]:
    if _in_transform():
        raise ReplayError(
            "Invert() cannot run under torch.func's transforms, which reject the saved-tensor "
            "hooks that it needs. Use torch.autograd.grad, or pass memory=Store()."
        )
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return couple_without_tape(steps, halves)
    backend, state = _start(halves)
    Tape(backend, HeapWatch(state[0].tensor)).record(steps, state)
    return [each.tensor for each in state]


def couple_without_tape(steps: Sequence[Step], halves: Sequence[Tensor]) -> list[Tensor]:
    """``Invert``'s arithmetic to the last bit, with autograd storing what it needs."""
    backend, state = _start(halves)
    for index, step in enumerate(steps):
        state[index % 2].add(step(state[1 - index % 2].tensor), backend)
    return [each.tensor for each in state]


def _start(halves: Sequence[Tensor]) -> tuple[str, list[Half]]:
    x = halves[0]
    backend = "reference"
    if has_values(x):
        if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(
                f"Invert() cannot carry a {type(x).__name__} as its stream. Pass a plain tensor, "
                "such as a DTensor's to_local(), or memory=Store()."
            )
        backend = selection.select(x.device)
    return backend, [Half(each.clone()) for each in halves]
