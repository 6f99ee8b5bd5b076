"""Running a step on trial: it is stopped before it does anything that tiles would do otherwise."""

import gc
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tapeless.errors import ReplayError
from tapeless.replay.ambient import Settings
from tapeless.replay.arguments import leaves, map_leaves
from tapeless.replay.call import tensors_of
from tapeless.replay.step import Step
from tapeless.replay.tiles import Inputs, batch_size, has_batch

# Their integer results are for their own backward, or take only a shape from the input.
_NOT_DECISIONS = (
    "attention",
    "max_pool",
    "_like",
    "new_",
    "sym_",
    "is_same_size",
    "_sdp_",
    "batch_norm",
)


class Refusal(Exception):
    """Why a step cannot be tiled, in words that follow its name."""


def run(
    step: Step,
    inputs: Inputs,
    read: Callable[[Sequence[Tensor], Any], list[Tensor]],
    *,
    saves: bool = False,
) -> list[Tensor]:
    """``read(state, output)``, detached. Only if the step ``saves`` can that take gradients."""
    watch, escapes = _Operators(inputs), list[weakref.ref[Any]]()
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
    watch: "_Operators",
    saves: bool,
    escapes: list[weakref.ref[Any]],
) -> list[Tensor]:
    """Whatever keeps part of the graph keeps one of ``escapes`` alive."""

    def pack(tensor: Tensor) -> _Saved:
        escapes.append(weakref.ref(saved := _Saved(tensor.detach() if saves else None)))
        return saved

    state = [each.detach().requires_grad_(_is_continuous(each)) for each in state]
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
    inputs = map_leaves(inputs, lambda leaf: leaf)
    given = leaves(inputs)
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
    if changed or _differ(leaves(inputs), given):
        raise Refusal("leaves something on itself or in an argument")


def _flat(table: list[Any] | dict[Any, Any]) -> list[Any]:
    return [*table, *table.values()] if isinstance(table, dict) else list(table)


def _differ(now: list[Any], before: list[Any]) -> bool:
    return len(now) != len(before) or any(map(operator.is_not, now, before))


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _Hooks(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.register_hook:
            raise Refusal("hooks a gradient")
        return func(*args, **(kwargs or {}))


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        state, kwargs = inputs
        batched = [each for each in tensors_of(dict(kwargs)) if has_batch(each, batch_size(state))]
        self._from_samples = weakref.WeakSet(_storages((state, batched)))
        self.refusal: str | None = None
        self.minds_decisions = True
        self._made = weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            self._refuse(f"calls {func.name()}, which cannot be looked into")
        if func.namespace == "prim":
            return func(*args, **kwargs)
        parameters = func._schema.arguments
        values = {each.name: each.default_value for each in parameters}
        values |= dict(zip(values, args, strict=False)) | kwargs
        if torch.Tag.nondeterministic_seeded in func.tags and _draws(values):
            self._refuse("draws random numbers")
        if func.namespace in ("c10d", "_c10d_functional"):
            self._refuse("talks to other processes")
        written = [values[p.name] for p in parameters if p.alias_info and p.alias_info.is_write]
        if "batch_norm" in func.name() and values.get("training"):
            written.append(values.get("running_mean"))
        if any(storage not in self._made for storage in _storages(written)):
            self._refuse("updates its state, as BatchNorm does")

        inputs = tensors_of((args, kwargs))
        # Routing, ranking and counting can tie samples together for some values and not others.
        sampled = [each for each in inputs if self._depends_on_samples(each)]
        may_decide = self.minds_decisions and bool(sampled) and any(map(_is_continuous, inputs))
        may_decide = may_decide and not any(part in func.name() for part in _NOT_DECISIONS)
        if may_decide and _needs_values(func):
            self._refuse(f"decides something from its activations, with {func}")
        result = func(*args, **kwargs)
        if may_decide and not all(map(_is_continuous, tensors_of(result))):
            self._refuse(f"decides something from its activations, with {func}")
        self._made |= set(_storages(result)) - set(_storages(inputs))
        if sampled:
            self._from_samples |= set(_storages((result, written)))
        if func is torch.ops.aten.lift_fresh.default:
            self._made |= set(_storages(result))
        return result

    def _depends_on_samples(self, tensor: Tensor) -> bool:
        return tensor.layout != torch.strided or tensor.untyped_storage() in self._from_samples

    def _refuse(self, reason: str) -> NoReturn:
        # Kept, as the step or TorchScript may catch the error.
        self.refusal = reason
        raise Refusal(reason)


def _draws(arguments: dict[str, Any]) -> bool:
    return all(arguments.get(name, True) for name in ("dropout_p", "training"))


def _needs_values(func: OpOverload) -> bool:
    return torch.Tag.data_dependent_output in func.tags or func is torch.ops.aten.nonzero.default


def _storages(value: object) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in tensors_of(value) if each.layout == torch.strided]
