"""A user's force, held to one function of the state for a whole call and its backward."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tapeless.equilibrium.jacobian import AutogradJacobian, Jacobian
from tapeless.errors import ReplayError
from tapeless.replay.ambient import RandomState, Settings
from tapeless.replay.module_state import ModuleState
from tapeless.replay.step import version_of

_PLAIN_ATTENTION = (False, False, False, True)


@dataclass(frozen=True)
class Traits:
    """What a model knows about its own force."""

    step: float = 1.0
    """The plain step that suits it."""
    leak: float = 1.0
    """It is ``-leak * z`` plus the part that is learned."""
    independent: bool = False
    """Whether it surely treats each sample alone."""
    takes_any_batch: bool = False
    """Whether it is independent, and a batch of another size costs no compilation."""
    jacobian: Callable[[Tensor], Jacobian] | None = None
    """A closed form at a state. Only for a force that has no randomness and writes nothing."""


class Force:
    """Solvers call it many times, but to the user's program it is called once, by ``perform``.

    Every other call is a rehearsal: it gets the same dropout masks, and updates no buffer.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        modules: list[nn.Module],
        device: torch.device,
        traits: Traits,
        keywords: dict[str, Any] | None = None,
    ) -> None:
        self.keywords = keywords or {}
        self.traits = traits
        self._function = function
        self._modules = ModuleState(modules)
        self._has_buffers = any(True for module in modules for _ in module.buffers())
        self._random = RandomState([device]) if traits.jacobian is None else None
        # Compiled code draws other random numbers than the eager calls that give the Jacobian.
        self._may_be_compiled = self._random is not None and "torch._dynamo" in sys.modules
        self._must_be_eager = False
        self._given = Settings.for_steps(device)
        autocast = {kind: (False, dtype) for kind, (_, dtype) in self._given.autocast.items()}
        self._precise = self._given._replace(autocast=autocast, grad_enabled=False)

    def precisely(self, *, grad_enabled: bool = False) -> ExitStack:
        """Without autocast: a difference of two half-precision forces is mostly noise."""
        return _applying(self._precise._replace(grad_enabled=grad_enabled).apply)

    def roughly(self, z: Tensor, x: Tensor) -> Tensor:
        """A rehearsal under the caller's autocast."""
        with self._given._replace(grad_enabled=False).applied():
            return self.rehearse(z, x)

    def rehearse(self, z: Tensor, x: Tensor) -> Tensor:
        if self._random is None:
            return self._call(z, x)
        rewinds = [self._random.apply, *[self._modules.apply] * self._has_buffers]
        with _applying(*rewinds):
            value = self._call(z, x)
            if not self._may_be_compiled:
                return value
            self._may_be_compiled, self._must_be_eager = False, self._random.has_advanced()
        return self.rehearse(z, x) if self._must_be_eager else value

    def perform(self, z: Tensor, x: Tensor) -> Tensor:
        value = self._call(z, x)
        self._modules.seal()
        return value

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """In backward: the weights, modes and settings that forward had."""
        weights = self._modules.weights
        if (name := weights.changed()) is not None:
            raise ReplayError(
                f"{name} was changed in place between forward and backward, so the fixed point's "
                "gradient would be wrong. Step the optimizer after backward."
            )
        with _applying(self._precise.apply, weights.apply, self._modules.apply):
            yield

    def linearise(
        self, z: Tensor, x: Tensor, *, twice: bool = False, differentiable: bool = False
    ) -> Jacobian:
        """``twice`` if its backward is to be differentiated, as ``jvp`` does."""
        if self.traits.jacobian is not None:
            return self.traits.jacobian(z)
        settings = self._precise._replace(grad_enabled=True)
        if twice or differentiable:
            settings = settings._replace(attention_kernels=_PLAIN_ATTENTION)
        with settings.applied(), uncompiled(), keeping_saves():
            return AutogradJacobian(functools.partial(self.rehearse, x=x), z, differentiable)

    def _call(self, z: Tensor, x: Tensor) -> Tensor:
        versions = version_of(z), version_of(x)
        with uncompiled() if self._must_be_eager else nullcontext():
            value = self._function(z, x, **self.keywords)
        if versions != (version_of(z), version_of(x)):
            raise ReplayError(
                "The force changed z or x in place, and the solver needs both again. Make that "
                "operation out of place (inplace=False), or clone the argument."
            )
        if not isinstance(value, Tensor):
            raise TypeError(f"The force must return a tensor, not a {type(value).__name__}.")
        if value.shape != z.shape:
            raise ValueError(
                f"The force must have the state's shape, {tuple(z.shape)}, but has "
                f"{tuple(value.shape)}. If the state is not shaped like x, pass a start."
            )
        if value.is_complex() != z.is_complex():
            raise TypeError(
                f"The force turned a {z.dtype} state into {value.dtype}, but must keep it real or "
                "complex."
            )
        return value.to(z.dtype)


@contextmanager
def uncompiled() -> Iterator[None]:
    """A compiled graph can be neither walked many times nor differentiated twice."""
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with torch.compiler.set_stance("force_eager"):
        yield


@contextmanager
def keeping_saves() -> Iterator[None]:
    """An enclosing checkpoint or tape would rerun the whole solve for each walk of a graph."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        yield
        return
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        yield


def _applying(*changes: Callable[[], Callable[[], None]]) -> ExitStack:
    with ExitStack() as stack:
        for apply in changes:
            stack.callback(apply())
        return stack.pop_all()
