"""Running a model's layers under other memory strategies for a while."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from tapeless.measure.patches import replaced
from tapeless.nn import FoldChain
from tapeless.pretrained.slimming import setups_in
from tapeless.replay.audit import UnreplayedInvert, Watch, WatchedInvert, WatchedRecompute
from tapeless.strategies import Invert, Recompute, Store, Strategy

Switch = Callable[[Strategy, bool], Strategy]
"""From a layer's own strategy, and whether it is a chain of folds, to the one to use."""


def own(memory: Strategy, _is_fold: bool) -> Strategy:
    return memory


def stored(_memory: Strategy, _is_fold: bool) -> Strategy:
    return Store()


def unreplayed(memory: Strategy, is_fold: bool) -> Strategy:
    """Stored, but rounding as ``Invert()`` does."""
    return UnreplayedInvert() if isinstance(memory, Invert) and not is_fold else Store()


def watched(watch: Watch, memory: Strategy, is_fold: bool) -> Strategy:
    if isinstance(memory, Recompute) and not is_fold:
        return WatchedRecompute(memory, watch)
    return WatchedInvert(watch) if isinstance(memory, Invert) else memory


def replaying_folds(root: nn.Module) -> list[nn.Module]:
    folds = (each for each in root.modules() if isinstance(each, FoldChain))
    return [each for each in folds if not isinstance(each.memory, Store)]


def uses_tiles(root: nn.Module) -> bool:
    strategies = [each.memory for each in _layers(root)]
    strategies += [setup.plan.memory for setup in setups_in(root)]
    return any(isinstance(each, Recompute) and each.tiles > 1 for each in strategies)


@contextmanager
def switched(root: nn.Module, switch: Switch) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in _layers(root):
            memory = switch(layer.memory, isinstance(layer, FoldChain))
            stack.enter_context(replaced(layer, "memory", memory))
        for setup in setups_in(root):
            plan = replace(setup.plan, memory=switch(setup.plan.memory, False))
            stack.enter_context(replaced(setup, "plan", plan))
        yield


def _layers(root: nn.Module) -> list[Any]:
    return [each for each in root.modules() if isinstance(vars(each).get("memory"), Strategy)]
