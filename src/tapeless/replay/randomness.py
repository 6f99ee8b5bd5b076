"""Giving a replay the random numbers that forward drew, and sparing those of other threads.

The default generators belong to the whole process. Rewinding one makes any other thread that is
drawing from it, such as a data loader's, get the same numbers twice.
"""

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from tapeless import torch_private
from tapeless.undoing import Undos, undoing

if TYPE_CHECKING:
    from tapeless.torch_private import OpOverload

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
        if not (torch_private.count_dispatch_modes() or torch_private.count_function_modes()):
            return self._differs()
        # The states are real tensors, whatever modes the step runs under.
        with torch_private.no_torch_dispatch(), torch_private.no_torch_function():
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
    drawn: list[object] = []

    def stop_at_a_draw(operator: "OpOverload", args: Any, kwargs: dict[str, Any]) -> None:
        if is_random(operator, args, kwargs):
            # Kept, as the step may catch the error.
            drawn.append(operator)
            raise RuntimeError("This call was made only to see whether it draws random numbers.")

    def run(undos: Undos) -> None:
        if torch_private.is_compiler_loaded():
            stance = torch.compiler.set_stance("force_eager")
            undos.append(lambda: stance.__exit__(None, None, None))
        with watch:
            function()

    watch = torch_private.before_each_operator(stop_at_a_draw)
    try:
        undoing(run)
    except Exception:
        return True
    return bool(drawn)


def is_random(operator: "OpOverload", args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention and RNNs are tagged as random whatever their dropout, and flash-attn never is."""
    is_tagged = torch.Tag.nondeterministic_seeded in operator.tags
    if not is_tagged and operator.namespace == "aten":
        return False
    values = {each.name: each.default_value for each in torch_private.schema_of(operator).arguments}
    values |= dict(zip(values, args, strict=False)) | kwargs
    if not is_tagged:
        return bool(values.get("dropout_p"))
    return all(values.get(name, True) for name in ("dropout_p", "dropout", "training", "train"))
