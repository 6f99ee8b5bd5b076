"""Standing in for a module's ``forward``, in a way that copying and pickling survive.

Hooks would not do: PEFT calls ``forward`` directly, and a hook cannot run a layer in tiles.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from tapeless.errors import TapelessError

_ATTRIBUTE = "_tapeless_forward"


class Patch:
    """``handler(module, forward, args, kwargs)`` runs the calls that record gradients."""

    __slots__ = ("_earlier", "_module", "handler")

    def __init__(self, module: nn.Module, handler: Callable[..., Any]) -> None:
        # Weak, so that deleting a model frees its weights at once.
        self._module = weakref.ref(module)
        self._earlier = vars(module).get("forward")
        self.handler: Callable[..., Any] | None = handler
        vars(module).update({"forward": self, _ATTRIBUTE: self})
        vars(module)["_replicate_for_data_parallel"] = _refuse_replication

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.handler is None or not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        return self.handler(self._module(), self.__wrapped__, args, kwargs)

    @property
    def __wrapped__(self) -> Any:
        if self._earlier is not None:
            return self._earlier
        if (module := self._module()) is None:
            raise ReferenceError("This forward's model has been deleted. Keep the model itself.")
        return type(module).forward.__get__(module)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainer and ``generate`` choose a model's arguments by it."""
        return inspect.signature(self.__wrapped__)

    def remove(self) -> None:
        """If something has wrapped it since, it stays inside that, and does nothing."""
        self.handler = None
        table = vars(self._module())
        del table[_ATTRIBUTE], table["_replicate_for_data_parallel"]
        if table.get("forward") is self:
            del table["forward"]
            if self._earlier is not None:
                table["forward"] = self._earlier

    def __getstate__(self) -> tuple[Any, ...]:
        return self._module(), self._earlier, self.handler

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        module, self._earlier, self.handler = state
        self._module = weakref.ref(module)


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get(_ATTRIBUTE)


def patches_in(model: nn.Module) -> Iterator[Patch]:
    return filter(None, map(patch_of, model.modules()))


def handler_of(module: nn.Module) -> object:
    return None if (patch := patch_of(module)) is None else patch.handler


def _refuse_replication() -> NoReturn:
    raise TapelessError(
        "nn.DataParallel cannot replicate a slimmed model, whose replicas would all run the "
        "original. Launch with torchrun, or make one device visible with CUDA_VISIBLE_DEVICES."
    )
