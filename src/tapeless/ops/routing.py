"""How a call reaches a kernel. No one binding of an operator serves all that torch can do to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tapeless import dry_run, torch_private
from tapeless.errors import TapelessError

_ORDINARY_TYPES = (Tensor, nn.Parameter)


def is_transformed() -> bool:
    """Whether ``torch.func`` or forward-mode differentiation is at work.

    They need the reference's plain torch: a registered operator would give them zero tangents.
    """
    return torch_private.is_in_transform() or torch_private.dual_level >= 0


def as_operator(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """For a registered operator, which a traced program calls without asking ``is_transformed``."""

    def guarded(*arguments: Any) -> Any:
        if torch_private.dual_level >= 0:
            raise TapelessError(
                "An exported or traced tapeless operator has no forward-mode derivative. "
                "Differentiate the original module, or use reverse mode."
            )
        # Beneath a dispatch mode, torch would ignore the flags that ``conj()`` and ``imag`` set.
        with (
            torch_private.excluding_key(torch.DispatchKey.Conjugate, False),
            torch_private.excluding_key(torch.DispatchKey.Negative, False),
        ):
            return kernel(*arguments)

    return guarded


def is_batched(gradient: Tensor) -> bool:
    """Whether this is the batch that ``autograd.grad(is_grads_batched=True)`` sends back."""
    return not torch.compiler.is_compiling() and torch_private.is_legacy_batched(gradient)


def is_traced(*tensors: Tensor) -> bool:
    """Whether the registered operator must be called, as no tracer sees a kernel's own writes."""
    if torch.compiler.is_compiling() or torch_private.count_dispatch_modes():
        # A dry run takes the eager path, for the sake of its scratch and what it saves.
        return torch.compiler.is_compiling() or not dry_run.state.is_active
    for tensor in tensors:
        if (
            type(tensor) not in _ORDINARY_TYPES
            or tensor.is_meta
            or torch_private.is_functional(tensor)
        ):
            return True
    return torch_private.is_tracing()
