"""Second derivatives of a fixed point, in memory that does not grow with the steps.

With ``J`` held constant, each step ``z - J^-1 force(z)`` makes one more derivative right.
``AtFixedPoint`` is the first such step, and this is the second. Both are of length zero.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tapeless import dry_run, torch_private
from tapeless.eager import never_compiled
from tapeless.equilibrium.backward import Backward, adjoint_of
from tapeless.equilibrium.force import Force
from tapeless.equilibrium.rules import GradientRule, Implicit
from tapeless.equilibrium.samples import zeroed
from tapeless.errors import ReplayError, TapelessError
from tapeless.replay.custom_nodes import custom_nodes


def is_possible(rule: GradientRule, force: Force) -> bool:
    """The transformer is spared the step unless its attention has a second derivative."""
    is_fused = force.traits.jacobian is not None and torch.backends.cuda.flash_sdp_enabled()
    return isinstance(rule, Implicit) and not is_fused


def refined(output: Tensor, x: Tensor, backward: Backward, value: Tensor, state: Tensor) -> Tensor:
    """``output`` has its first derivative. The last two are what ``AtFixedPoint`` was given."""
    call = _Call(backward.force, x.requires_grad)
    root = state + zeroed(output - output.detach(), backward.lost)
    again = call.record(root, x)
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
        self.has_gradient = self._is_running = False

    def record(self, root: Tensor, x: Tensor) -> Tensor:
        first = torch_private.next_node_number()
        try:
            value = self._run(root, x)
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):
                raise
            # torch.func refuses them, so a force that uses it keeps this graph.
            value = self._force.rehearse(root, x)
        self._kinds, self._saved = list(map(_kind, self._saved.values())), {}
        for node in custom_nodes([value], first):
            node.register_hook(functools.partial(_linear_part, weakref.ref(node)))
        return value

    def _run(self, state: Tensor, x: Tensor) -> Tensor:
        """It holds what is saved, which a force that is an energy's gradient needs at once."""
        self._saved, self._is_running = {}, True
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._keep, self._recover):
                return self._force.rehearse(state, x)
        finally:
            self._is_running = False

    def _keep(self, tensor: Tensor) -> int:
        self._saved[len(self._saved)] = tensor.detach()
        return len(self._saved) - 1

    @never_compiled
    def _recover(self, number: int) -> Tensor:
        """Autograd asks even if no gradient comes this way."""
        if self._is_running:
            return self._saved[number]
        if number not in self._saved:
            self._force.resume(self._repeat)
        return self._saved.pop(number)

    def _repeat(self) -> None:
        state, x = (each.detach() for each in self.arguments)
        with self._force.precisely(grad_enabled=True):
            self._run(state.requires_grad_(), x.requires_grad_(self._differentiates_x))
        if list(map(_kind, self._saved.values())) == self._kinds:
            return
        if self.has_gradient:
            raise ReplayError(
                "The force ran other operations in backward than in forward, so its second "
                "derivative would be wrong. Change neither its caches nor which weights require "
                "gradients in between, or use gradient=Unroll()."
            )
        self._saved = {
            number: torch.ones(shape, dtype=dtype, device=device)
            for number, (shape, dtype, device) in enumerate(self._kinds)
        }


def _linear_part(
    node: Callable[[], Any], results: Sequence[Tensor | None], gradients: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """A custom backward may add a gradient of its own, which the first step has added already."""
    if all(each is None for each in gradients):
        return (None,) * len(results)
    own = node().apply(*(each if each is None else torch.zeros_like(each) for each in gradients))
    added = [each for each in (own if isinstance(own, tuple) else [own]) if each is not None]
    if any(dry_run.ever(each != 0) for each in added):
        raise TapelessError(
            f"The force's {node().name()} adds a gradient of its own, so the fixed point has no "
            "second derivative. Add that term to the loss instead."
        )
    return tuple(results)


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
