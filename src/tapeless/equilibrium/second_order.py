"""Second derivatives of a fixed point, in memory that does not grow with the steps.

With ``J`` held constant, each step ``z - J^-1 force(z)`` makes one more derivative right.
``AtFixedPoint`` is the first such step, and this is the second. Both are of length zero.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tapeless.eager import never_compiled
from tapeless.equilibrium.backward import Backward, adjoint_of
from tapeless.equilibrium.force import Force
from tapeless.equilibrium.rules import GradientRule, Implicit
from tapeless.equilibrium.samples import zeroed
from tapeless.errors import ReplayError


def is_possible(rule: GradientRule, force: Force) -> bool:
    """The transformer is spared the step unless its attention has a second derivative."""
    is_fused = force.traits.jacobian is not None and torch.backends.cuda.flash_sdp_enabled()
    return isinstance(rule, Implicit) and not is_fused


def refined(output: Tensor, x: Tensor, backward: Backward, value: Tensor, state: Tensor) -> Tensor:
    """``output`` has its first derivative. The last two are what ``AtFixedPoint`` was given."""
    call = _Call(backward.force, x.requires_grad)
    root = state + zeroed(output - output.detach(), backward.lost)
    with torch.autograd.graph.saved_tensors_hooks(call.drop, call.recover):
        again = backward.force.rehearse(root, x)
    saved = (value.detach(), state, x.detach())
    result: Tensor = _SecondStep.apply(again, output, backward, call, *saved)
    return result


class _Call:
    """A call of the force that keeps nothing, as most programs never need its graph."""

    def __init__(self, force: Force, differentiates_x: bool) -> None:
        self._force, self._differentiates_x = force, differentiates_x
        self._kinds: list[tuple[Any, ...]] = []
        self._saved: dict[int, Tensor] = {}
        self.arguments: Sequence[Tensor] = ()
        """Backward brings them, so that a checkpoint around the layer can drop them till then."""
        self.has_gradient = False

    def drop(self, tensor: Tensor) -> int:
        self._kinds.append(_kind(tensor))
        return len(self._kinds) - 1

    @never_compiled
    def recover(self, number: int) -> Tensor:
        """Autograd asks even if no gradient comes this way."""
        if number not in self._saved:
            self._saved = dict(enumerate(self._force.resume(self._repeat)))
        return self._saved.pop(number)

    def _repeat(self) -> list[Tensor]:
        state, x = (each.detach() for each in self.arguments)
        saved: list[Tensor] = []

        def keep(tensor: Tensor) -> None:
            saved.append(tensor.detach())

        hooks = torch.autograd.graph.saved_tensors_hooks(keep, torch.as_tensor)
        with self._force.precisely(grad_enabled=True), hooks:
            self._force.rehearse(state.requires_grad_(), x.requires_grad_(self._differentiates_x))
        if list(map(_kind, saved)) == self._kinds:
            return saved
        if self.has_gradient:
            raise ReplayError(
                "The force ran other operations in backward than in forward, so its second "
                "derivative would be wrong. Change neither its caches nor which weights require "
                "gradients in between, or use gradient=Unroll()."
            )
        return [
            torch.ones(shape, dtype=dtype, device=device) for shape, dtype, device in self._kinds
        ]


class _SecondStep(torch.autograd.Function):
    """Returns ``output``. Only a backward that is itself recorded goes through ``again``."""

    @staticmethod
    def forward(
        ctx: Any, again: Tensor, output: Tensor, backward: Backward, call: _Call, *saved: Tensor
    ) -> Tensor:
        # The call lasts as long as something of its graph still needs it.
        ctx.backward_plan, ctx.call = backward, weakref.ref(call)
        ctx.save_for_backward(*saved)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, is_recorded = ctx.saved_tensors, torch.is_grad_enabled()
        if (call := ctx.call()) is not None:
            call.arguments = saved[1:]
            call.has_gradient |= is_recorded
        adjoint = adjoint_of(gradient, ctx.backward_plan, *saved) if is_recorded else None
        return adjoint, gradient, *[None] * (2 + len(saved))


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
