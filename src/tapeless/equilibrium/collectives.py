"""Refusing a force that talks to other processes."""

import sys

from torch import nn

from tapeless.errors import TapelessError


def refuse_collectives(force: nn.Module) -> None:
    """Each process iterates as long as its own samples need, so their calls would not pair up."""
    kinds: tuple[type, ...] = (nn.parallel.DistributedDataParallel,)
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        kinds += (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)
    for module in force.modules():
        if isinstance(module, kinds) or (isinstance(module, nn.SyncBatchNorm) and module.training):
            raise TapelessError(
                f"The force has a {type(module).__name__}, whose every call waits for the other "
                "processes, but each process takes its own number of steps. Wrap the equilibrium "
                "layer as a whole, or a module above it, and use no SyncBatchNorm in the force."
            )
