"""The process's and the thread's settings that decide what a step computes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.backends import cuda

from tapeless.backends import selection

Undo = Callable[[], None]

_CPU = torch.device("cpu")


class Settings(NamedTuple):
    grad_enabled: bool
    autocast: dict[str, tuple[bool, torch.dtype]]
    autocast_cache: bool
    attention_kernels: tuple[bool, bool, bool, bool]
    backend: str | None

    @classmethod
    def for_steps(cls, device: torch.device) -> "Settings":
        """The current settings, as steps on ``device`` are to run under them."""
        kinds = filter(torch.amp.is_autocast_available, {"cpu", device.type})
        # Autocast's weight cache would keep one cast copy per layer alive.
        return cls._current(kinds)._replace(autocast_cache=False)

    @classmethod
    def _current(cls, kinds: Iterable[str]) -> "Settings":
        return cls(
            torch.is_grad_enabled(),
            {
                kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
                for kind in kinds
            },
            torch.is_autocast_cache_enabled(),
            # Despite their home in torch.backends.cuda, these choose the CPU's kernel too.
            (
                cuda.flash_sdp_enabled(),
                cuda.mem_efficient_sdp_enabled(),
                cuda.cudnn_sdp_enabled(),
                cuda.math_sdp_enabled(),
            ),
            selection.requested(),
        )

    def apply(self) -> Undo:
        current = self._current(self.autocast)
        self._replace_live(current)
        return lambda: current._replace_live(self)

    @contextmanager
    def applied(self) -> Iterator[None]:
        undo = self.apply()
        try:
            yield
        finally:
            undo()

    def _replace_live(self, live: "Settings") -> None:
        torch._C._set_grad_enabled(self.grad_enabled)
        torch.set_autocast_cache_enabled(self.autocast_cache)
        if self.autocast != live.autocast:
            for kind, (enabled, dtype) in self.autocast.items():
                torch.set_autocast_enabled(kind, enabled)
                torch.set_autocast_dtype(kind, dtype)
        if self.attention_kernels != live.attention_kernels:
            flash, efficient, cudnn, math = self.attention_kernels
            cuda.enable_flash_sdp(flash)
            cuda.enable_mem_efficient_sdp(efficient)
            cuda.enable_cudnn_sdp(cudnn)
            cuda.enable_math_sdp(math)
        if self.backend != live.backend:
            selection.request(self.backend)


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

    def apply(self) -> Undo:
        current = RandomState([device for device, _ in self._accelerators])
        self._set()
        return current._set

    def has_advanced(self) -> bool:
        """Whether any of the generators has been used since."""
        pairs = [(self._cpu.get_state(), torch.default_generator.get_state())]
        for device, state in self._accelerators:
            pairs.append((state, torch.get_device_module(device).get_rng_state(device)))
        return not all(torch.equal(*pair) for pair in pairs)

    def _set(self) -> None:
        torch.default_generator.set_state(self._cpu.get_state())
        for device, state in self._accelerators:
            torch.get_device_module(device).set_rng_state(state, device)
