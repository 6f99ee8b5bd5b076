"""The memory and time of one training step."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from tapeless.measure.allocations import peak_bytes
from tapeless.measure.process import growth_bytes
from tapeless.measure.saved import saved_for_backward
from tapeless.measure.timing import time_interleaved
from tapeless.measure.units import format_bytes, format_seconds

_TIMED_CALLS = 3


@dataclass(frozen=True, kw_only=True)
class Profile:
    peak_bytes: int
    """The most tensor memory alive during the step, above what was alive before it."""
    saved_bytes: int
    """The most distinct storage held for backward at one time, parameters aside."""
    saved_tensors: int
    """How many times autograd was given a tensor to keep."""
    process_growth_bytes: int
    """How far the process's resident memory rose."""
    seconds: float
    """The median time of a step, with no measuring of memory under way."""

    def __str__(self) -> str:
        return (
            f"peak tensor memory  {format_bytes(self.peak_bytes)}\n"
            f"saved for backward  {format_bytes(self.saved_bytes)} ({self.saved_tensors} saves)\n"
            f"process growth      {format_bytes(self.process_growth_bytes)}\n"
            f"time                {format_seconds(self.seconds)}"
        )


def profile(step: Callable[[], object], *, model: nn.Module | None = None) -> Profile:
    """Measure ``step``, a function of no arguments that runs forward and, usually, backward.

    ``step`` is called seven times, and its side effects, such as an optimizer's, happen each time.
    The first call only warms up, so gradients that stay allocated between steps are not part of
    the peak. ``model``'s weights are left out of ``saved_bytes`` even where the step reaches them
    through a detached alias.
    """
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(
            f"step must be a function of no arguments, but got a {type(step).__name__}. Pass, for "
            "example, lambda: model(x).sum().backward()."
        )
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got a {type(model).__name__}.")
    peak = peak_bytes(step)
    saved_bytes, saved_tensors = saved_for_backward(step, model)
    return Profile(
        peak_bytes=peak,
        saved_bytes=saved_bytes,
        saved_tensors=saved_tensors,
        process_growth_bytes=growth_bytes(step),
        seconds=time_interleaved({"step": step}, _TIMED_CALLS)["step"].median,
    )
