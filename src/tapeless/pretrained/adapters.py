"""PEFT hands some adapters their arguments through hooks that last for one forward pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import nn


class PassingHook(NamedTuple):
    module: nn.Module
    key: int
    hook: Callable[..., Any]
    with_kwargs: bool


def passing_hooks(layer: nn.Module) -> list[PassingHook]:
    return [
        PassingHook(module, key, hook, key in module._forward_pre_hooks_with_kwargs)
        for module in layer.modules()
        for key, hook in module._forward_pre_hooks.items()
        if module is not layer and _is_from_peft(hook)
    ]


@contextmanager
def reinstalled(hooks: list[PassingHook]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, key, hook, with_kwargs in hooks:
            if key not in module._forward_pre_hooks:
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=with_kwargs))
        yield


def _is_from_peft(hook: object) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("peft.")
