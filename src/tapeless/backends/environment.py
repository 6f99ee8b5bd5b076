"""The versions and the hardware that a result came from."""

import platform
from pathlib import Path

import psutil
import torch

from tapeless.backends import library
from tapeless.version import __version__


def describe() -> dict[str, str | int | None]:
    loaded = library.load()
    return {
        "tapeless": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "threads": torch.get_num_threads(),
        "cpu_backend": "native" if isinstance(loaded, library.Library) else "reference",
        "instruction_set": loaded.instruction_set if isinstance(loaded, library.Library) else None,
    }


def device_failure(device: torch.device | str) -> str | None:
    """Why nothing can be computed on ``device``, or None if it works."""
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        return (str(error) or type(error).__name__).splitlines()[0].split(". ")[0]
    return None


def device_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def total_bytes(device: torch.device) -> int:
    """Of a device that torch cannot ask, the host's, which Apple's GPU shares."""
    module = torch.get_device_module(device)
    if device.type != "cpu" and module.is_available() and hasattr(module, "get_device_properties"):
        return int(module.get_device_properties(device).total_memory)
    return psutil.virtual_memory().total


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
