"""Whether Triton can run on a device. Finding that out does not import it."""

import functools
import importlib.util
import os

import torch

INTERPRETER_VARIABLE = "TRITON_INTERPRET"


def obstacle(device: torch.device) -> str | None:
    if device.type != "cuda" and not (device.type == "cpu" and is_interpreting()):
        hint = f", or on the CPU with {INTERPRETER_VARIABLE}=1" if device.type == "cpu" else ""
        return f"the Triton kernels run on CUDA devices{hint}"
    if not _is_installed():
        return "Triton is not installed (pip install the version that your torch requires)"
    return None


def is_interpreting() -> bool:
    return os.environ.get(INTERPRETER_VARIABLE, "").lower() in ("1", "true", "on", "yes", "y")


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None
