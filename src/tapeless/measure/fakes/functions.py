"""Swapping the user's tensors for their twins before autograd sees them.

The step keeps its own parameters, in closures and in optimizers, but every use of one, ``.grad``
included, goes to the twin.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode

from tapeless import dry_run, torch_private, trees
from tapeless.measure.backward import Backward
from tapeless.measure.fakes import custom
from tapeless.measure.fakes.operators import FakeLog
from tapeless.measure.fakes.twins import Twins
from tapeless.measure.fakes.unknown import Unknown, ValueNeeded
from tapeless.measure.patches import replaced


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
        engine = torch_private.run_backward
        group = torch_private.group_by_device
        first_node = torch_private.next_node_number()

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if not dry_run.state.is_active:
                return engine(*args, **kwargs)
            args = self._swapped(args)
            call = Backward(args[0], args[4], kwargs["accumulate_grad"])
            earlier, self._log.function = self._log.function, ""
            try:
                with self:
                    leaves = custom.real_leaves(call, self._twins, first_node)
                    return custom.run_backward(engine, args, kwargs, leaves, self._twins)
            finally:
                self._log.function = earlier

        def group_twins(*args: Any) -> Any:
            return group(*self._swapped(args))

        with (
            replaced(*torch_private.home_of("run_backward"), run_backward),
            replaced(*torch_private.home_of("group_by_device"), group_twins),
            custom.swapping_arguments(self._swapped),
            self,
        ):
            yield

    def _swapped(self, value: Any) -> Any:
        return trees.map_tensors(value, self._twins.of) if dry_run.state.is_active else value
