"""A layer whose output is the state at which a force vanishes."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tapeless import trees
from tapeless.eager import is_capturing_graph, never_compiled
from tapeless.equilibrium import Anderson, Implicit, SolveReport
from tapeless.equilibrium.collectives import refuse_collectives
from tapeless.equilibrium.force import Force, Traits
from tapeless.equilibrium.relaxation import Relaxation
from tapeless.equilibrium.rules import GradientRule, require_rule
from tapeless.equilibrium.solvers import Solver, require_solver
from tapeless.errors import TapelessError
from tapeless.ops.arguments import COMPUTE_TYPES, is_autocasting, require_dense
from tapeless.ops.routing import is_transformed
from tapeless.ops.stream import has_kernels
from tapeless.options import require_choice

OnFailure = Literal["raise", "status"]

_HALF_TYPES = (torch.bfloat16, torch.float16)


class Relaxing(nn.Module):
    """The options and reports of a module that solves for a fixed point."""

    def __init__(self, solver: Solver, gradient: GradientRule, on_failure: OnFailure) -> None:
        super().__init__()
        self.solver = solver
        self.gradient = gradient
        self.on_failure = on_failure
        self.forward_report: SolveReport | None = None
        self.backward_report: SolveReport | None = None
        self._require_options()

    def extra_repr(self) -> str:
        return f"solver={self.solver}, gradient={self.gradient}, on_failure={self.on_failure!r}"

    def _relaxation(self, force: Force) -> Relaxation:
        self._require_options()
        self.forward_report = self.backward_report = None
        raises = self.on_failure == "raise"
        return Relaxation(force, self.solver, self.gradient, raises, self._record)

    def _record(self, when: str, report: SolveReport) -> None:
        setattr(self, f"{when}_report", report)

    def _require_options(self) -> None:
        require_solver(self.solver)
        require_rule(self.gradient)
        require_choice("on_failure", self.on_failure, ("raise", "status"))

    def _refuse_tracing(self, x: Tensor) -> None:
        if is_capturing_graph() or is_transformed() or not has_kernels(x):
            raise TapelessError(
                f"{type(self).__name__} decides from the values how long to iterate, so it cannot "
                "be exported, traced, run on meta tensors or put under torch.func or forward-mode "
                "differentiation. Do that to its force instead."
            )


class Equilibrium(Relaxing):
    """Maps ``x`` to the ``z`` with ``force(z, x) = 0``, in memory that does not grow with steps.

    ``force`` is a module or any function; for a fixed point of ``f``, it is ``f(z, x) - z``.
    Gradients reach ``x`` and whatever the force uses. The first dimension of ``z`` counts samples,
    each of which converges on its own; a vector or a scalar is one sample.

    ``forward_report`` and ``backward_report`` hold the residual, steps and status of each sample in
    the latest solves. A solve that fails raises ``ConvergenceError``, unless ``on_failure`` is
    ``"status"``. ``solver``, ``gradient`` and ``on_failure`` may be changed between calls.

    ``device`` and ``dtype``, if given, move the force as ``to`` does.
    """

    def __init__(
        self,
        force: Callable[..., Tensor],
        *,
        solver: Solver = Anderson(),
        gradient: GradientRule = Implicit(),
        on_failure: OnFailure = "raise",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(solver, gradient, on_failure)
        if not callable(force):
            raise TypeError(f"force must be a module or a function of (z, x), but got {force!r}.")
        self.force = force
        if device is not None or dtype is not None:
            self.to(device=device, dtype=dtype)

    @never_compiled
    def forward(self, x: Tensor, start: Tensor | None = None, **kwargs: Any) -> Tensor:
        """Solve from ``start``, or from zeros shaped like ``x``. The force also gets ``kwargs``."""
        require_dense("input", x)
        self._refuse_tracing(x)
        start = _valid_start(torch.zeros_like(x) if start is None else start)
        if isinstance(self.force, nn.Module):
            refuse_collectives(self.force)
        modules = _modules_of(self.force)
        if is_autocasting(x.device.type) and not _has_half_weights(modules):
            x, start, kwargs = trees.map_tensors((x, start, kwargs), _widened)
        function = self.force
        shape = start.shape
        if len(shape) < 2:
            function, start = functools.partial(_as_batch, function, shape), start.reshape(1, -1)
        relaxation = self._relaxation(Force(function, modules, start.device, Traits(), kwargs))
        state, _ = relaxation.attach(relaxation.solve(x, start), x, start)
        return state if len(shape) > 1 else state.view(shape)


def _modules_of(force: Any) -> list[nn.Module]:
    """The force itself, or those that a method, a partial or a closure holds."""
    if isinstance(force, nn.Module):
        return [force]
    held = trees.leaves(trees.bound_to(force))
    inner = _modules_of(force.func) if isinstance(force, functools.partial) else []
    return inner + [each for each in held if isinstance(each, nn.Module)]


def _valid_start(start: Tensor) -> Tensor:
    require_dense("start", start)
    if start.dtype not in (*COMPUTE_TYPES, torch.complex64, torch.complex128):
        raise TypeError(
            f"The state must be floating-point, but would be {start.dtype}. Convert x, or pass a "
            "start."
        )
    return start


def _has_half_weights(modules: list[nn.Module]) -> bool:
    return any(weight.dtype in _HALF_TYPES for each in modules for weight in each.parameters())


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALF_TYPES else tensor


def _as_batch(
    force: Callable[..., Any], shape: torch.Size, z: Tensor, x: Tensor, /, **kwargs: Any
) -> Any:
    value = force(z.view(shape), x, **kwargs)
    return value.reshape(z.shape) if isinstance(value, Tensor) and value.shape == shape else value
