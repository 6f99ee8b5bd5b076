"""The device that a benchmark runs on, and falling back to the CPU when it fails."""

import contextlib
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from tapeless.backends import environment

CPU = torch.device("cpu")


@dataclass
class Target:
    requested: torch.device
    error: str | None = None
    """Why the requested device is not the one in use."""

    @property
    def device(self) -> torch.device:
        return self.requested if self.error is None else CPU

    def has_failed(self) -> bool:
        """Try the device. If it does not work, the CPU takes its place from now on."""
        if self.device.type == "cpu":
            return False
        self.error = environment.device_failure(self.device)
        return self.error is not None

    def describe(self) -> dict[str, str | None]:
        return {
            "device": str(self.device),
            "device_name": environment.device_name(self.device),
            "requested_device": str(self.requested),
            "device_error": self.error,
        }


def is_building_on_cpu() -> bool:
    return torch.get_default_device().type == "cpu"


def building_on(device: torch.device) -> AbstractContextManager[Any]:
    """New tensors go to the device. That slows each call of torch, so no timed step runs inside."""
    return contextlib.nullcontext() if device.type == "cpu" else device
