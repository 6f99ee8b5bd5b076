"""A step for a layer whose input is a tensor or any nest of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from tapeless import trees
from tapeless.replay.step import Step

# No keyword argument has this name.
_INPUT = "its input"


def step_for(
    name: str, layer: nn.Module, x: Any, kwargs: Mapping[str, Any]
) -> tuple[Step, list[Tensor]]:
    """And its state. The nest is an argument, in which a replay finds its own state's tensors."""
    if isinstance(x, Tensor):
        function = _call_on_a_copy if starts_in_place(layer) else _call
        return Step(name, layer, layer, function, kwargs), [x]
    if not (state := trees.tensors_in(x)):
        raise TypeError(
            f"The input of {name} must be a tensor, or a tuple, list, dict or dataclass with "
            f"tensors in it, but got a {type(x).__name__}."
        )
    return Step(name, layer, layer, _call_on_nest, {_INPUT: x, **kwargs}), state


def starts_in_place(layer: nn.Module) -> bool:
    """As ``ReLU(inplace=True)`` does, which would overwrite the input that a replay needs."""
    if isinstance(layer, nn.Sequential) and len(layer):
        return starts_in_place(layer[0])
    return getattr(layer, "inplace", False) is True


def _call(layer: nn.Module, state: Sequence[Tensor], kwargs: Mapping[str, Any]) -> Any:
    return layer(state[0], **kwargs)


def _call_on_a_copy(layer: nn.Module, state: Sequence[Tensor], kwargs: Mapping[str, Any]) -> Any:
    return layer(state[0].clone(), **kwargs)


def _call_on_nest(layer: nn.Module, _state: Sequence[Tensor], kwargs: Mapping[str, Any]) -> Any:
    others = dict(kwargs)
    return layer(others.pop(_INPUT), **others)
