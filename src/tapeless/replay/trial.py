"""Running a step on trial: it is stopped before it does anything that tiles would do otherwise."""

import gc
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from tapeless.errors import ReplayError
from tapeless.replay.ambient import Settings
from tapeless.replay.containers import contents, map_contents
from tapeless.replay.operators import Made, Operators, Refusal, is_continuous
from tapeless.replay.step import Step
from tapeless.replay.tiles import Inputs


def run(
    step: Step,
    inputs: Inputs,
    read: Callable[[Sequence[Tensor], Any], list[Tensor]],
    *,
    saves: bool = False,
    made: Made | None = None,
) -> list[Tensor]:
    """``read(state, output)``, detached. Only if the step ``saves`` can that take gradients."""
    watch, escapes = Operators(inputs, made), list[weakref.ref[Any]]()
    try:
        with _unchanged(step.module, inputs) as (state, kwargs):
            results = _call(step.with_arguments(kwargs), state, read, watch, saves, escapes)
            del state, kwargs
    except (Refusal, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Refusal(watch.refusal or f"fails on part of the batch, with {error!r}") from None
    if _any_alive(escapes):
        gc.collect()
    if _any_alive(escapes):
        raise ReplayError(
            f"{step.name} hands a tensor to something outside it, such as a list of side losses, "
            "which would get one for each tile. Pass tiles=1, or the list by keyword."
        )
    return results


def _any_alive(references: list[weakref.ref[Any]]) -> bool:
    return any(each() is not None for each in references)


class _Saved:
    def __init__(self, tensor: Tensor | None) -> None:
        self._tensor = tensor

    def unpack(self) -> Tensor:
        if self._tensor is None:
            raise Refusal("takes a gradient of its own")
        return self._tensor


def _call(
    step: Step,
    state: Sequence[Tensor],
    read: Callable[[Sequence[Tensor], Any], list[Tensor]],
    watch: Operators,
    saves: bool,
    escapes: list[weakref.ref[Any]],
) -> list[Tensor]:
    """Whatever keeps part of the graph keeps one of ``escapes`` alive."""

    def pack(tensor: Tensor) -> _Saved:
        escapes.append(weakref.ref(saved := _Saved(tensor.detach() if saves else None)))
        return saved

    state = [each.detach().requires_grad_(is_continuous(each)) for each in state]
    escapes += [weakref.ref(each) for each in state if each.requires_grad]
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(Settings.for_steps(state[0].device).applied())
        stack.enter_context(saved_tensors_hooks(pack, _Saved.unpack))
        with watch:
            with _Hooks():
                output = step(*state)
            watch.minds_decisions = False
            results = [each.detach() for each in read(state, output)]
    if watch.refusal is not None:
        raise Refusal(watch.refusal)
    return results


@contextmanager
def _unchanged(root: nn.Module, inputs: Inputs) -> Iterator[Inputs]:
    """Yields a copy of the inputs' containers. Changes to those or to the modules are refused."""
    inputs = map_contents(inputs, lambda leaf: leaf)
    given = contents(inputs)
    tables: list[Any] = [vars(module) for module in root.modules()]
    tables += [each for table in tables for each in table.values() if isinstance(each, list | dict)]
    copies = [(table, _flat(table), table.copy()) for table in tables]
    try:
        yield inputs
    finally:
        changed = [(table, copy) for table, flat, copy in copies if _differ(_flat(table), flat)]
        for table, copy in changed:
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(copy)
    if changed or _differ(contents(inputs), given):
        raise Refusal("leaves something on itself or in an argument")


def _flat(table: list[Any] | dict[Any, Any]) -> list[Any]:
    return [*table, *table.values()] if isinstance(table, dict) else list(table)


def _differ(now: list[Any], before: list[Any]) -> bool:
    return len(now) != len(before) or any(map(operator.is_not, now, before))


class _Hooks(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.register_hook:
            raise Refusal("hooks a gradient")
        return func(*args, **(kwargs or {}))
