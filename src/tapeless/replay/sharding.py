"""Replays that FSDP2 does not expect.

A replay that autograd asks for happens while FSDP2 has that step's weights gathered. One that only
moves the cursor past a step does not: FSDP2 gathers them for it and never frees them, and the next
forward would use those stale copies in place of the optimizer's update.
"""

import sys

from torch import nn

from tapeless.replay.ambient import Undo


def note_sharding(root: nn.Module) -> Undo:
    """The result reshards the units in ``root`` that have been gathered since this call."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    units = [each for each in root.modules() if fsdp and isinstance(each, fsdp.FSDPModule)]
    weights = [list(unit.parameters()) for unit in units]

    def undo() -> None:
        for unit, before in zip(units, weights, strict=True):
            if any(now is not then for now, then in zip(unit.parameters(), before, strict=True)):
                unit.reshard()

    return undo


def gather(module: nn.Module) -> None:
    """For a replay that goes straight to ``forward``, past the hooks that would do this."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) and isinstance(module, fsdp.FSDPModule):
        module.unshard()
