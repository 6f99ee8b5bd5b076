"""Leaving a module as it was found."""

import operator
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tapeless.replay.ambient import RandomState


@contextmanager
def preserving(root: nn.Module, arguments: object) -> Iterator[Callable[[Tensor], bool]]:
    """On exit, restore the random state and all that is reachable through modules and containers.

    Yields a test of whether a tensor is one found on entry, with the contents that it had.
    """
    copies: dict[int, Tensor] = {}
    with ExitStack() as on_exit:
        for value in _reachable([root, arguments]):
            if isinstance(value, Tensor):
                # Weights too: Embedding's max_norm, for one, rewrites them during forward.
                copies[id(value)] = value.detach().clone()
                on_exit.callback(_restore_tensor, value, copies[id(value)])
            elif isinstance(value, torch.Generator):
                on_exit.callback(value.set_state, value.get_state())
            elif isinstance(value, random.Random):
                on_exit.callback(value.setstate, value.getstate())
            elif isinstance(value, dict | list | set | deque):
                on_exit.callback(_restore_container, value, _contents(value))
        on_exit.callback(random.setstate, random.getstate())
        on_exit.callback(np.random.set_state, np.random.get_state())
        on_exit.callback(RandomState({copy.device for copy in copies.values()}).apply())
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
        elif isinstance(value, dict | list | set | deque | tuple):
            pending += _contents(value)
    return list(found.values())


def _contents(container: Any) -> list[Any]:
    """The items; for a dict, its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _restore_container(container: Any, contents: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        count = len(contents) // 2
        for key, value in zip(contents[:count], contents[count:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _restore_tensor(tensor: Tensor, copy: Tensor) -> None:
    # Through `data`, which leaves the version that a pending backward checks.
    if tensor.shape != copy.shape:
        tensor.data = copy
    elif not _equal(tensor, copy):
        tensor.data.copy_(copy)


def _equal(tensor: Tensor, copy: Tensor) -> bool:
    return tensor.layout != torch.strided or torch.equal(tensor, copy)
