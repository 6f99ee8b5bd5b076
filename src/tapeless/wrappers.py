"""Torch's modules whose every call talks to other processes."""

import sys

from torch import nn


def distributed_types() -> tuple[type, ...]:
    """FSDP is slow to import, and no module can be one before it has been."""
    kinds: tuple[type, ...] = (nn.parallel.DistributedDataParallel,)
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        kinds += (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)
    return kinds
