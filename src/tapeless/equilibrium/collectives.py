"""Refusing a force that talks to other processes."""

from torch import nn

from tapeless.errors import TapelessError
from tapeless.wrappers import distributed_types


def refuse_collectives(force: nn.Module) -> None:
    """Each process iterates as long as its own samples need, so their calls would not pair up."""
    kinds = distributed_types()
    for module in force.modules():
        if isinstance(module, kinds) or (isinstance(module, nn.SyncBatchNorm) and module.training):
            raise TapelessError(
                f"The force has a {type(module).__name__}, whose every call waits for the other "
                "processes, but each process takes its own number of steps. Wrap the equilibrium "
                "layer as a whole, or a module above it, and use no SyncBatchNorm in the force."
            )
