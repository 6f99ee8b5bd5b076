"""One call of a user's module on one half of the state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tapeless.errors import ReplayError


@dataclass
class Step:
    name: str
    """What errors call this step."""
    module: nn.Module
    """Whose mode, buffers and weights a replay depends on."""
    owner: nn.Module
    """The outermost module that ``function`` calls."""
    function: Callable[[Tensor, Mapping[str, Any]], Tensor]
    kwargs: Mapping[str, Any]

    def with_arguments(self, kwargs: Mapping[str, Any]) -> "Step":
        return Step(self.name, self.module, self.owner, self.function, kwargs)

    def __call__(self, x: Tensor) -> Tensor:
        """The term that this step adds to the other half."""
        version = version_of(x)
        term = self.function(x, self.kwargs)
        if version_of(x) != version:
            raise ReplayError(
                f"{self.name} changed its input in place, and that input is the stream itself. "
                "Make its first operation out of place (inplace=False), or clone its input."
            )
        self._validate(term, x)
        return term

    def _validate(self, term: object, x: Tensor) -> None:
        if not isinstance(term, Tensor):
            raise TypeError(
                f"{self.name} returned a {type(term).__name__}, but a branch must return one "
                "tensor. Wrap it in a module that picks the tensor to add."
            )
        if term.shape != x.shape:
            raise ValueError(
                f"{self.name} turned shape {tuple(x.shape)} into {tuple(term.shape)}, but a "
                "branch must keep the shape of its half. Change shapes between two sequences."
            )
        if term.device != x.device:
            raise ValueError(
                f"{self.name} got a tensor on {x.device} and returned one on {term.device}. "
                "Move its result back to the input's device."
            )


def version_of(tensor: Tensor) -> int:
    """How often the tensor was written in place; 0 where torch does not count."""
    if torch.compiler.is_dynamo_compiling():
        return 0
    try:
        return tensor._version
    except (RuntimeError, ValueError):  # Inference tensors, and lazy layers' placeholders.
        return 0
