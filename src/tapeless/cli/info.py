"""Print versions, back ends and the instruction set."""

import argparse

import torch

from tapeless.backends import environment, library, selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has none."""


def run(options: argparse.Namespace) -> int:
    facts = environment.describe()
    rows = {name: facts[name] for name in ("tapeless", "torch", "python", "system", "processor")}
    rows["threads"] = facts["threads"]
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    rows["accelerator"] = str(accelerator or "none")
    if accelerator is not None and (model := environment.device_name(accelerator)):
        rows["accelerator"] = f"{accelerator} ({model})"
    for name in selection.BACKENDS:
        device = accelerator if name == "triton" and accelerator else torch.device("cpu")
        reason = selection.obstacle(name, device)
        rows[f"{name} back end"] = "available" if reason is None else f"unavailable: {reason}"
    loaded = library.load()
    if isinstance(loaded, library.Library) and not loaded.threaded:
        rows["native back end"] = "available, on one thread: torch's OpenMP runtime was not found"
    rows["used on the CPU"] = facts["cpu_backend"]
    rows["instruction set"] = facts["instruction_set"] or "none"
    for name, value in rows.items():
        print(f"{name:<20}{value}")
    return 0
