"""Giving a replay the random numbers that forward drew, and sparing those of other threads.

The default generators belong to the whole process. Rewinding one makes any other thread that is
drawing from it, such as a data loader's, get the same numbers twice.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from tapeless.undoing import Undos, undoing

_CPU = torch.device("cpu")


class RandomState:
    """The default generators of the CPU and of ``devices``, as they are when this is made."""

    __slots__ = ("_accelerators", "_cpu")

    def __init__(self, devices: Iterable[torch.device]) -> None:
        # A clone is half the size of `get_state`'s tensor, and quicker to take than to compare.
        self._cpu = torch.default_generator.clone_state()
        self._accelerators = [
            (device, torch.get_device_module(device).get_rng_state(device))
            for device in devices
            if device != _CPU and device.type != "meta"
        ]

    def again(self) -> "RandomState":
        """The same generators, as they are now."""
        return RandomState([device for device, _ in self._accelerators])

    def apply(self, undos: Undos) -> None:
        undos.append(self.again().set)
        self.set()

    def has_advanced(self) -> bool:
        """Whether any of the generators has been used since."""
        if not (torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()):
            return self._differs()
        # The states are real tensors, whatever modes the step runs under.
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return self._differs()

    def _differs(self) -> bool:
        pairs = [(self._cpu.get_state(), torch.default_generator.get_state())]
        for device, state in self._accelerators:
            pairs.append((state, torch.get_device_module(device).get_rng_state(device)))
        return any(then.numpy().tobytes() != now.numpy().tobytes() for then, now in pairs)

    def set(self) -> None:
        torch.default_generator.set_state(self._cpu.get_state())
        for device, state in self._accelerators:
            torch.get_device_module(device).set_rng_state(state, device)


def has_other_threads() -> bool:
    return threading.active_count() > 1


def draws(function: Callable[[], object]) -> bool:
    """Whether it would use a default generator. It is stopped before it does."""
    # Other processes would not join in with the collectives of an extra call.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return True
    watch = _Draws()

    def run(undos: Undos) -> None:
        if "torch._dynamo" in sys.modules:
            stance = torch.compiler.set_stance("force_eager")
            undos.append(lambda: stance.__exit__(None, None, None))
        with watch:
            function()

    try:
        undoing(run)
    except Exception:
        return True
    return watch.has_drawn


def is_random(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention and RNNs are tagged as random whatever their dropout."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    values = {each.name: each.default_value for each in operator._schema.arguments}
    values |= dict(zip(values, args, strict=False)) | kwargs
    return all(values.get(name, True) for name in ("dropout_p", "dropout", "training", "train"))


class _Draws(TorchDispatchMode):
    has_drawn = False

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_random(func, args, kwargs or {}):
            # Kept, as the step may catch the error.
            self.has_drawn = True
            raise RuntimeError("This call was made only to see whether it draws random numbers.")
        return func(*args, **(kwargs or {}))
