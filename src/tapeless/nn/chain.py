"""Any list of layers, recomputed in backward."""

import functools
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from tapeless.eager import never_compiled
from tapeless.replay.recorder import Recorder
from tapeless.replay.step import Step
from tapeless.replay.strategies import recomputes
from tapeless.strategies import Recompute, Store, Strategy


class Chain(nn.Sequential):
    """``nn.Sequential`` that keeps a few of its layers' inputs, and recomputes all else.

    ``layers`` is an iterable of modules, or a mapping or ``nn.Sequential`` whose names are kept,
    and with them the keys of its state dict. A layer takes the output of the one before, which may
    be a tensor of any shape or a tuple, list or dict of tensors, and every keyword argument.

    With ``memory=Recompute()``, activation memory is one layer's plus one input per layer, and each
    layer runs once more during backward. ``Recompute(slots, tiles)`` lowers both terms, and
    ``Store()`` is plain autograd. The ``memory`` attribute may be changed between calls.

    ``device`` and ``dtype``, if given, move the layers as ``to`` does.
    """

    def __init__(
        self,
        layers: Iterable[nn.Module] | Mapping[str, nn.Module],
        *,
        memory: Strategy = Recompute(),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(_by_name(layers))
        _require_supported(memory)
        self.memory = memory
        if device is not None or dtype is not None:
            self.to(device=device, dtype=dtype)

    def forward(self, x: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        _require_supported(self.memory)
        if isinstance(self.memory, Recompute) and recomputes(self.memory):
            return self._record(self.memory, x, kwargs)
        for layer in self:
            x = layer(x, **kwargs)
        return x

    def __getitem__(self, index: slice | int) -> Any:
        item = super().__getitem__(index)
        if isinstance(index, slice):
            vars(item)["memory"] = self.memory
        return item

    def extra_repr(self) -> str:
        return f"memory={self.memory}"

    @never_compiled
    def _record(self, memory: Recompute, x: Any, kwargs: Mapping[str, Any]) -> Any:
        recorder = Recorder(memory)
        for index, (key, layer) in enumerate(self._modules.items()):
            assert layer is not None
            name = f"layer {key} ({type(layer).__name__})"
            values, structure = tree_flatten(x)
            state = [each for each in values if isinstance(each, Tensor)]
            if not state:
                raise TypeError(
                    f"The input of {name} must be a tensor, or a tuple, list or dict with tensors "
                    f"in it, but got a {type(x).__name__}."
                )
            others = [Tensor if isinstance(each, Tensor) else each for each in values]
            step = Step(
                name, layer, layer, functools.partial(_call, layer, others, structure), kwargs
            )
            del values
            x = recorder.run(step, state, remaining=len(self) - index)
        return x


def _call(
    layer: nn.Module,
    others: list[Any],
    structure: TreeSpec,
    state: Sequence[Tensor],
    kwargs: Mapping[str, Any],
) -> Any:
    """``others`` are the input's leaves, with the class ``Tensor`` in each tensor's place."""
    supply = iter([each.clone() for each in state] if _starts_in_place(layer) else state)
    values = [next(supply) if each is Tensor else each for each in others]
    return layer(tree_unflatten(values, structure), **kwargs)


def _starts_in_place(layer: nn.Module) -> bool:
    """As ``ReLU(inplace=True)`` does, which would overwrite the input that a replay needs."""
    if isinstance(layer, nn.Sequential) and len(layer):
        return _starts_in_place(layer[0])
    return getattr(layer, "inplace", False) is True


def _by_name(layers: object) -> "OrderedDict[str, nn.Module]":
    named: Iterable[tuple[str, Any]]
    if isinstance(layers, nn.Sequential | nn.ModuleDict):
        named = layers._modules.items()
    elif isinstance(layers, Mapping):
        named = layers.items()
    elif isinstance(layers, Iterable):
        named = ((str(index), layer) for index, layer in enumerate(layers))
    else:
        raise TypeError(f"layers must be a list of modules, but got a {type(layers).__name__}.")
    modules = OrderedDict(named)
    for name, layer in modules.items():
        if not isinstance(layer, nn.Module):
            raise TypeError(f"Each layer must be a module, but layer {name} is {layer!r}.")
    return modules


def _require_supported(memory: object) -> None:
    if not isinstance(memory, Recompute | Store):
        raise TypeError(
            f"A Chain's memory must be tapeless.Recompute() or tapeless.Store(), but got "
            f"{memory!r}. Invert() needs the pairs of a ReversibleSequence."
        )
