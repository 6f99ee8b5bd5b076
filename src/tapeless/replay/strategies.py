"""Running a reversible sequence's steps under each strategy.

Pickled models name ``Invert`` and ``Store`` as members of this module, so both must stay in it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from tapeless.backends import selection
from tapeless.eager import is_capturing_graph, never_compiled
from tapeless.errors import ReplayError
from tapeless.ops.stream import has_kernels, has_values
from tapeless.replay.fragmentation import HeapWatch
from tapeless.replay.half import Half
from tapeless.replay.step import Step
from tapeless.replay.tape import Tape
from tapeless.strategies import Invert, Store, Strategy


class Audit(Invert, ABC):
    """A stand-in for ``Invert`` that runs a sequence in its own way. Folds take it as that."""

    @abstractmethod
    def couple(self, steps: Sequence[Step], halves: Sequence[Tensor]) -> list[Tensor]: ...


def require_supported(memory: object) -> None:
    if not isinstance(memory, (Invert, Store)):
        raise TypeError(
            f"memory must be tapeless.Invert() or tapeless.Store(), but got {memory!r}."
        )


def couple(memory: Strategy, steps: Sequence[Step], halves: Sequence[Tensor]) -> list[Tensor]:
    """Add the steps' terms to the two halves in turn, starting with the first half.

    Each step reads the half that it does not add to.
    """
    require_supported(memory)
    if isinstance(memory, Audit):
        return memory.couple(steps, halves)
    if isinstance(memory, Store):
        return _store(steps, halves)
    if not torch.is_grad_enabled() and (torch.compiler.is_compiling() or _in_transform()):
        # Nothing will be rebuilt, and plain additions can be fused and batched.
        return _store(steps, halves)
    if is_capturing_graph():
        return _store(steps, halves)
    return _invert(steps, halves)


def _store(steps: Sequence[Step], halves: Sequence[Tensor]) -> list[Tensor]:
    # Copies keep the caller's tensor safe from a branch that works in place.
    state = [each.clone() for each in halves]
    for index, step in enumerate(steps):
        state[index % 2] = state[index % 2] + step(state[1 - index % 2])
    return state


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
    if has_kernels(x):
        if has_values(x) and type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(
                f"Invert() cannot carry a {type(x).__name__} as its stream. Pass a plain tensor, "
                "such as a DTensor's to_local(), or memory=Store()."
            )
        backend = selection.select(x.device)
    return backend, [Half(each.clone()) for each in halves]
