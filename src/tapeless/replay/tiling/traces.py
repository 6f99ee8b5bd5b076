"""Removing what a trial left behind."""

import functools
import gc
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from tapeless import torch_private
from tapeless.errors import ReplayError
from tapeless.replay.reach import reach_of
from tapeless.replay.step import Step
from tapeless.replay.tiling.cutting import Inputs
from tapeless.replay.tiling.refusal import Refusal
from tapeless.replay.tiling.samples import storage_of
from tapeless.snapshot import Snapshot, State
from tapeless.trees import CountKind
from tapeless.undoing import Undos


def watch(undos: Undos, step: Step, inputs: Inputs) -> Callable[[object], None]:
    """The result, given a call's output, refuses what that did to the modules or the inputs."""
    holders = Snapshot([inputs]).holders
    given = {key for key, holder in holders.items() if holder.kind.base is not tuple}
    before = reach_of(step.module, step.root, inputs).snapshot
    if any(isinstance(each.kind, CountKind) for each in before.holders.values()):
        raise Refusal("has a counter, which a trial could not put back")
    before.states |= {id(array): State(array) for array, _ in before.large_arrays}
    undos.append(before.restore)

    def require_unchanged(output: object) -> None:
        if before.has_changed():
            raise Refusal("leaves something on itself or in an argument")
        # The next step would get one tile's copy, and not the caller's own.
        if not given.isdisjoint(Snapshot([output]).holders):
            raise Refusal("hands on a list or dict of its input")

    return require_unchanged


def take_back(name: str, lent: weakref.WeakSet[Any]) -> None:
    """Tensors on the ``lent`` storages that are still alive were handed to something outside."""

    def is_lent(value: Any) -> bool:
        if not issubclass(type(value), Tensor):
            return False
        # Any tensor of the process may come here, such as a lazy layer's or one without a storage.
        with torch_private.no_torch_function(), suppress(RuntimeError):
            return storage_of(value) in lent
        return False

    def holds(value: object) -> bool:
        return any(map(is_lent, value)) if type(value) is tuple else is_lent(value)

    if lent:
        gc.collect()
    if not lent:
        return
    for cache in gc.get_objects():
        if type(cache) is functools._lru_cache_wrapper:
            inside = gc.get_referents(cache)
            tables = [each for each in inside if type(each) is dict]
            if any(map(holds, [*inside, *gc.get_referents(*tables)])):
                cache.cache_clear()
            del inside, tables
    if not lent:
        return
    # An entry of a dict, or an attribute, may have replaced a value that cannot be put back.
    is_undone = True
    for holder in gc.get_objects():
        if type(holder) is list and any(map(holds, holder)):
            holder[:] = [each for each in holder if not holds(each)]
        elif type(holder) is dict:
            for key in [key for key, value in list(holder.items()) if holds(value)]:
                del holder[key]
                is_undone = False
    gc.collect()
    if is_undone and not lent:
        raise Refusal("hands a tensor to a list outside it, which would get one for each tile")
    raise ReplayError(
        f"{name} hands a tensor to something outside it, such as a dict of side losses, which "
        "would get one for each tile. Pass tiles=1, or the dict by keyword."
    )
