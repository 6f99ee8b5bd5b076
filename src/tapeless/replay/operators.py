"""Watching the operators of a step on trial, for any that tiles would change."""

import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from tapeless.replay.call import storages, tensors_of
from tapeless.replay.containers import contents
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
_RANKING = ("median", "::mode", "kthvalue", "sort", "topk", "cummax", "cummin", "unique")
# They give every row the same.
_REPEATING = ("expand", "repeat", "zeros", "ones", "full", "empty")

Shapes = tuple[torch.Size, ...]
Made = dict[tuple[OpOverload, Shapes], set[Shapes]]
"""By operator and its inputs' shapes: the shapes that it made from anything but the samples."""


class Refusal(Exception):
    """Why a step cannot be tiled, in words that follow its name."""


def require_same_rows(for_two: Made, for_one: Made) -> None:
    """A table cut to the batch's size starts again in each tile, which zeros in it would hide."""
    for key, shapes in for_two.items():
        others = for_one.get(key, shapes)
        if shapes - others and others - shapes:
            raise Refusal(f"treats samples by their place in the batch, with {key[0]}")


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, inputs: Inputs, made: Made | None) -> None:
        super().__init__()
        state, kwargs = inputs
        arguments = tensors_of(contents(dict(kwargs)))
        samples = [*state, *(each for each in arguments if has_batch(each, batch_size(state)))]
        self._from_samples = weakref.WeakSet(storages(samples))
        self._from_floats = weakref.WeakSet(storages(list(filter(is_continuous, samples))))
        self._shapes = made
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
        if values.get("scale_grad_by_freq"):
            self._refuse("counts its tokens across the batch")
        written = [values[p.name] for p in parameters if p.alias_info and p.alias_info.is_write]
        if "batch_norm" in func.name() and values.get("training"):
            written.append(values.get("running_mean"))
        if any(storage not in self._made for storage in storages(written)):
            self._refuse("updates its state, as BatchNorm does")

        inputs = tensors_of((args, kwargs))
        # Routing, ranking and counting can tie samples together for some values and not others.
        sampled = [each for each in inputs if self._depends_on_samples(each)]
        may_decide = self.minds_decisions and bool(sampled) and any(map(is_continuous, inputs))
        may_decide = may_decide and not any(part in func.name() for part in _NOT_DECISIONS)
        if may_decide and _needs_values(func):
            self._refuse(f"decides something from its activations, with {func}")
        # NaN shows where floats go. Integers have no such value, and most leave a maximum alone.
        has_floats = any(each in self._from_floats for each in storages(sampled))
        if sampled and not has_floats and _reduces_rows(func, values):
            self._refuse(f"lets its samples interact, with {func}")
        result = func(*args, **kwargs)
        if may_decide and not all(map(is_continuous, tensors_of(result))):
            self._refuse(f"decides something from its activations, with {func}")
        self._made |= set(storages(result)) - set(storages(inputs))
        if sampled:
            self._from_samples |= set(storages((result, written)))
        elif self._shapes is not None and not any(part in func.name() for part in _REPEATING):
            self._shapes.setdefault((func, _shapes(inputs)), set()).add(_shapes(result))
        if has_floats:
            self._from_floats |= set(storages((result, written)))
        if func is torch.ops.aten.lift_fresh.default:
            self._made |= set(storages(result))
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


def _reduces_rows(func: OpOverload, arguments: dict[str, Any]) -> bool:
    tensor = arguments.get("self")
    reduces = torch.Tag.reduction in func.tags or any(part in func.name() for part in _RANKING)
    if not reduces or not isinstance(tensor, Tensor) or tensor.ndim == 0:
        return False
    dims = contents(arguments.get("dim"))
    return not dims or any(dim in (None, 0, -tensor.ndim) for dim in dims)


def _shapes(value: object) -> Shapes:
    return tuple(each.shape for each in tensors_of(value) if not each.is_nested)
