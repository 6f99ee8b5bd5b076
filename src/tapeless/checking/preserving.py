"""Leaving a module as it was found."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from tapeless.measure.containers import MUTABLE, contents_of, keeping_random_state, restore


@contextmanager
def preserving(root: nn.Module, arguments: object) -> Iterator[Callable[[Tensor], bool]]:
    """On exit, restore the random state and all that is reachable through modules and containers.

    Yields a test of whether a tensor is one found on entry, with the contents that it had.
    """
    copies: dict[int, Tensor] = {}
    values = _reachable([root, arguments])
    with ExitStack() as on_exit:
        for value in values:
            if isinstance(value, Tensor):
                # Weights too: Embedding's max_norm, for one, rewrites them during forward.
                copies[id(value)] = value.detach().clone()
                on_exit.callback(_restore_tensor, value, copies[id(value)])
            elif isinstance(value, MUTABLE):
                on_exit.callback(restore, value, contents_of(value))
        devices = {copy.device for copy in copies.values()}
        on_exit.enter_context(keeping_random_state(values, devices))
        yield lambda tensor: id(tensor) in copies and _equal(tensor, copies[id(tensor)])


def _reachable(pending: list[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    while pending:
        value = pending.pop()
        if id(value) in found:
            continue
        found[id(value)] = value
        if isinstance(value, nn.Module):
            # A scripted module keeps these outside its attributes.
            pending += [*value.children(), *value.parameters(False), *value.buffers(False)]
        if isinstance(value, nn.Module | SimpleNamespace):
            pending.append(vars(value))
        elif isinstance(value, (*MUTABLE, tuple)):
            pending += contents_of(value)
    return list(found.values())


def _restore_tensor(tensor: Tensor, copy: Tensor) -> None:
    # Through `data`, which leaves the version that a pending backward checks.
    if tensor.shape != copy.shape:
        tensor.data = copy
    elif not _equal(tensor, copy):
        tensor.data.copy_(copy)


def _equal(tensor: Tensor, copy: Tensor) -> bool:
    return tensor.layout != torch.strided or torch.equal(tensor, copy)
