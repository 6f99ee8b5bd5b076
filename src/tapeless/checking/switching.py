"""Running a model's layers under other memory strategies for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from tapeless.nn import FoldChain
from tapeless.strategies import Invert, Store, Strategy


def replaying_folds(root: nn.Module) -> list[nn.Module]:
    folds = (each for each in root.modules() if isinstance(each, FoldChain))
    return [each for each in folds if not isinstance(each.memory, Store)]


@contextmanager
def switched(root: nn.Module, for_invert: Strategy, stores_folds: bool) -> Iterator[None]:
    """Give ``for_invert`` to each layer that has ``Invert()``, or ``Store()`` to the folds."""
    changes = [
        (each, for_invert)
        for each in root.modules()
        if isinstance(vars(each).get("memory"), Invert)
    ]
    if stores_folds:
        changes += [(each, Store()) for each in replaying_folds(root)]
    earlier = [(layer, vars(layer)["memory"]) for layer, _ in changes]
    try:
        for layer, strategy in changes:
            vars(layer)["memory"] = strategy
        yield
    finally:
        for layer, strategy in earlier:
            vars(layer)["memory"] = strategy
