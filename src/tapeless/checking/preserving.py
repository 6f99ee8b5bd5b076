"""Leaving a module as it was found."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tapeless.replay.ambient import RandomState


@contextmanager
def preserving(root: nn.Module, arguments: Iterable[Tensor]) -> Iterator[None]:
    """On exit, restore attributes, the containers and tensors they hold, and the random state."""
    containers: list[tuple[Any, Any]] = []
    generators: list[tuple[torch.Generator, Tensor]] = []
    tensors = {id(tensor): tensor for tensor in (*root.parameters(), *root.buffers(), *arguments)}
    for module in root.modules():
        for value in (vars(module), *vars(module).values()):
            if isinstance(value, dict | list | set):
                containers.append((value, value.copy()))
            elif isinstance(value, torch.Generator):
                generators.append((value, value.get_state()))
            elif isinstance(value, Tensor):
                tensors[id(value)] = value
    # Weights too: Embedding's max_norm, for one, rewrites them during forward.
    copies = [(tensor, tensor.detach().clone()) for tensor in tensors.values()]
    restore_random_state = RandomState({tensor.device for tensor in tensors.values()}).apply()
    try:
        yield
    finally:
        restore_random_state()
        for generator, state in generators:
            generator.set_state(state)
        for container, contents in containers:
            container.clear()
            if isinstance(container, list):
                container.extend(contents)
            else:
                container.update(contents)
        for tensor, copy in copies:
            # Through `data`, which leaves the version that a pending backward checks.
            if tensor.shape != copy.shape:
                tensor.data = copy
            elif tensor.layout == torch.strided and not torch.equal(tensor, copy):
                tensor.data.copy_(copy)
