"""Remembering and putting back Python's containers and the random state."""

import operator
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

MUTABLE = (dict, list, set, deque)


def contents_of(container: Any) -> list[Any]:
    """The items; for a dict, its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def as_dict(contents: list[Any]) -> dict[Any, Any]:
    count = len(contents) // 2
    return dict(zip(contents[:count], contents[count:], strict=True))


def has_changed(container: Any, contents: list[Any]) -> bool:
    now = contents_of(container)
    return len(now) != len(contents) or not all(map(operator.is_, now, contents))


def restore(container: Any, contents: list[Any]) -> None:
    if not has_changed(container, contents):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in as_dict(contents).items():
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


@contextmanager
def keeping_random_state(
    values: Iterable[object], devices: Iterable[torch.device]
) -> Iterator[None]:
    """The global generators, those of ``devices``, and any among ``values``."""
    with ExitStack() as on_exit:
        on_exit.callback(np.random.set_state, np.random.get_state())
        on_exit.callback(random.setstate, random.getstate())
        for value in (torch.default_generator, *values):
            if type(value) is torch.Generator:
                on_exit.callback(value.set_state, value.get_state())
            elif issubclass(type(value), random.Random) and type(value) is not random.SystemRandom:
                on_exit.callback(value.setstate, value.getstate())  # type: ignore[attr-defined]
            elif type(value) is np.random.RandomState:
                on_exit.callback(value.set_state, value.get_state(legacy=False))
            elif type(value) is np.random.Generator:
                bits = value.bit_generator
                on_exit.callback(setattr, bits, "state", bits.state)
        for device in devices:
            if device.type not in ("cpu", "meta"):
                module = torch.get_device_module(device)
                on_exit.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield
