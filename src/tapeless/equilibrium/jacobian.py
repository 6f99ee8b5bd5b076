"""Products with a force's Jacobian at one state."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from tapeless import dry_run
from tapeless.equilibrium.samples import as_real, probe
from tapeless.errors import TapelessError, is_out_of_memory

_ADJOINTNESS_TOLERANCE = 1e-4
_SECOND_BACKWARD = (
    "Second derivatives and Propagation's correction need the product of the force's Jacobian with "
    "a vector, which comes from differentiating its backward, but {}. Write the force with "
    "operations that support double backward; for first derivatives, use gradient=Implicit()."
)


class Jacobian(Protocol):
    def vjp(self, vector: Tensor) -> Tensor:
        """``J^T vector``."""

    def jvp(self, vector: Tensor) -> Tensor:
        """``J vector``."""


class AutogradJacobian:
    """From one recorded call. With ``differentiable``, a product has gradients for the weights."""

    def __init__(
        self, force: Callable[[Tensor], Tensor], state: Tensor, differentiable: bool
    ) -> None:
        self._state = state.detach().requires_grad_()
        self._differentiable = differentiable
        with torch.enable_grad():
            self._value = force(self._state)
        self._transposed: tuple[Tensor, Tensor] | None = None
        if not self._value.requires_grad:
            raise _ignores_state()

    def vjp(self, vector: Tensor) -> Tensor:
        return self._pull_back(vector, self._differentiable)

    def jvp(self, vector: Tensor) -> Tensor:
        """``J^T u`` is linear in ``u``, so its own backward multiplies by ``J``."""
        try:
            if self._transposed is None:
                self._transposed = self._transpose()
            return torch.autograd.grad(*self._transposed, vector, retain_graph=True)[0]
        except RuntimeError as error:
            if isinstance(error, TapelessError) or is_out_of_memory(error):
                raise
            raise TapelessError(_SECOND_BACKWARD.format(f"that failed ({error})")) from error

    def _pull_back(self, vector: Tensor, create_graph: bool) -> Tensor:
        (product,) = torch.autograd.grad(
            self._value,
            self._state,
            vector,
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
        )
        if product is None:
            raise _ignores_state()
        return product

    def _transpose(self) -> tuple[Tensor, Tensor]:
        left, right = probe(self._state).requires_grad_(), probe(self._state, 1)
        with torch.enable_grad():
            pulled = self._pull_back(left, create_graph=True)
        (pushed,) = torch.autograd.grad(pulled, left, right, retain_graph=True)
        # A backward that autograd cannot see into drops out of the second one without an error.
        terms = torch.stack([as_real(pulled) * as_real(right), -as_real(left) * as_real(pushed)])
        terms = terms.detach()
        if dry_run.ever(terms.sum().abs() > _ADJOINTNESS_TOLERANCE * terms.norm()):
            raise TapelessError(_SECOND_BACKWARD.format("a part of that is not differentiable"))
        return pulled, left


def _ignores_state() -> TapelessError:
    return TapelessError(
        "Autograd finds no path from the force's first argument to its result, so the fixed point "
        "has no gradient. Write the force as force(z, x), and do not detach z inside it."
    )
