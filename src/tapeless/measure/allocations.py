"""Peak tensor memory, from the allocator's own events."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable

import torch
from torch.autograd import profiler

from tapeless.errors import TapelessError

_MARKER = "tapeless.measured_step"


def peak_bytes(step: Callable[[], object], *, warm_up: bool = True) -> int:
    """The most tensor memory alive during ``step``, above what was alive before it.

    Calls ``step`` twice and measures the second call. The profiler cannot see the release of
    blocks older than itself, such as the gradients that ``zero_grad`` drops, so it watches the
    first call too; a warm step that releases none can do without ``warm_up``. If the step allocates
    on an accelerator, the figure is that device's.
    """
    if torch._C._autograd._profiler_enabled():
        raise TapelessError(
            "Memory cannot be measured inside another profiler, as torch runs one at a time. "
            "Call this outside that profiler's block."
        )
    # Otherwise the profiler logs each start and stop to stderr.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with profiler.profile(profile_memory=True, use_kineto=True) as recording:
        if warm_up:
            step()
        with profiler.record_function(_MARKER):
            step()
    events = recording.kineto_results.events()
    start = next(event.start_ns() for event in events if event.name() == _MARKER)
    changes: defaultdict[str, list[int]] = defaultdict(list)
    allocations = (
        each for each in events if each.name() == "[memory]" and each.start_ns() >= start
    )
    for event in sorted(allocations, key=lambda each: each.start_ns()):
        changes[f"{event.device_type().name}:{event.device_index()}"].append(event.nbytes())
    devices = [device for device in changes if not device.startswith("CPU")] or list(changes)
    peaks = (max(itertools.accumulate(changes[device], initial=0)) for device in devices)
    return max(peaks, default=0)
