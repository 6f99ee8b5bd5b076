"""Swapping the user's tensors for their twins before autograd sees them.

The step keeps its own parameters, in closures and in optimizers, but every use of one, ``.grad``
included, goes to the twin.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tapeless import dry_run, trees
from tapeless.errors import TapelessError
from tapeless.measure.backward import Backward
from tapeless.measure.fakes.operators import FakeLog
from tapeless.measure.fakes.twins import Twins
from tapeless.measure.fakes.unknown import Unknown, ValueNeeded
from tapeless.measure.patches import replaced, wrapping_functions


class Substitution(TorchFunctionMode):
    def __init__(self, twins: Twins, log: FakeLog) -> None:
        self._twins, self._log = twins, log

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = trees.map_tensors((args, kwargs or {}), self._twins.of)
        name = getattr(func, "__name__", "")
        if name in ("data_ptr", "numpy", "__array__") and self._twins.is_stand_in(args[0]):
            # Our own kernels are idle. Any other would write through the null pointer.
            if name == "data_ptr" and sys._getframe(1).f_globals["__name__"].startswith(
                "tapeless."
            ):
                return 0
            raise ValueNeeded(f"Tensor.{name}")
        if name == "__format__" and self._twins.is_stand_in(args[0]):
            return "?"
        earlier, self._log.function = self._log.function, name.strip("_")
        try:
            return func(*args, **kwargs)
        except ValueNeeded as error:
            if name == "item":
                return Unknown(error.operator)
            raise
        finally:
            self._log.function = earlier

    @contextmanager
    def everywhere(self) -> Iterator[None]:
        """Also where torch asks no mode: custom functions, backward and the foreach optimizers."""
        engine = vars(torch.autograd)["_engine_run_backward"]
        group = torch._C._group_tensors_by_device_and_dtype

        def apply(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            # A list keeps its identity, as the function may be meant to fill it.
            args = tuple(self._swapped(each) if isinstance(each, Tensor) else each for each in args)
            return original(*args, **kwargs)

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if not dry_run.state.is_active:
                return engine(*args, **kwargs)
            args = self._swapped(args)
            if kwargs["accumulate_grad"]:
                self._refuse_real_leaves(Backward(args[0], (), accumulates=True))
            earlier, self._log.function = self._log.function, ""
            try:
                with self:
                    return engine(*args, **kwargs)
            finally:
                self._log.function = earlier

        def group_twins(*args: Any) -> Any:
            return group(*self._swapped(args))

        with (
            replaced(torch.autograd, "_engine_run_backward", run_backward),
            replaced(torch._C, "_group_tensors_by_device_and_dtype", group_twins),
            wrapping_functions(apply),
            self,
        ):
            yield

    def _swapped(self, value: Any) -> Any:
        return trees.map_tensors(value, self._twins.of) if dry_run.state.is_active else value

    def _refuse_real_leaves(self, call: Backward) -> None:
        if any(self._twins.of(leaf) is not leaf for leaf in call.leaves()):
            raise TapelessError(
                "The step hands a tensor that requires a gradient to TorchScript or a C++ "
                "extension, so backward would write to its real .grad. Use tapeless.profile."
            )
