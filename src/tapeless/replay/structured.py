"""Calling a layer whose input is a tensor or any nest of them, from a flat state."""

from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tapeless.replay.containers import contents
from tapeless.replay.operators import Refusal


class StructuredCall:
    """A step's function. Until ``release``, it holds the input that it was made for."""

    def __init__(self, name: str, layer: nn.Module, x: Any) -> None:
        values, self._structure = tree_flatten(x)
        self._layer = layer
        self._copies = isinstance(x, Tensor) and starts_in_place(layer)
        # The input's leaves, with the class in each tensor's place.
        self._others = [Tensor if isinstance(each, Tensor) else each for each in values]
        self._original: Any = x
        self.state = [each for each in values if isinstance(each, Tensor)]
        if not self.state:
            raise TypeError(
                f"The input of {name} must be a tensor, or a tuple, list or dict with tensors in "
                f"it, but got a {type(x).__name__}."
            )
        for other in filter(_hides_activations, self._others):
            raise TypeError(
                f"The input of {name} has tensors inside a {type(other).__name__}, which would all "
                "be kept. Use a tuple or dict, or pass it to the chain by keyword."
            )

    def release(self) -> None:
        self._original, self.state = None, []

    def __call__(self, state: Sequence[Tensor], kwargs: Mapping[str, Any]) -> Any:
        if self._copies:
            return self._layer(state[0].clone(), **kwargs)
        if list(map(id, state)) == list(map(id, self.state)):
            # The caller is to see what the layer does to its lists and dicts.
            return self._layer(self._original, **kwargs)
        supply = iter(state)
        values = [next(supply) if each is Tensor else each for each in self._others]
        x = tree_unflatten(values, self._structure)
        is_tile = bool(self.state)
        before = _nodes(x) if is_tile else []
        output = self._layer(x, **kwargs)
        if is_tile:
            shared = [node for node in _nodes(output) if any(node is each for each in before)]
            is_changed = list(map(id, _nodes(x))) != list(map(id, before))
            if is_changed or any(isinstance(n, MutableSequence | MutableMapping) for n in shared):
                raise Refusal("changes or hands on a list or dict of its input")
        return output


def starts_in_place(layer: nn.Module) -> bool:
    """As ``ReLU(inplace=True)`` does, which would overwrite the input that a replay needs."""
    if isinstance(layer, nn.Sequential) and len(layer):
        return starts_in_place(layer[0])
    return getattr(layer, "inplace", False) is True


def _nodes(tree: object) -> list[object]:
    """Its containers and leaves."""
    found: list[object] = []

    def note(node: object) -> bool:
        found.append(node)
        return False

    tree_leaves(tree, is_leaf=note)
    return found


def _hides_activations(value: object) -> bool:
    if isinstance(value, nn.Module | type):
        return False
    inside = contents([value, getattr(value, "__dict__", None)])
    return any(isinstance(each, Tensor) and each.grad_fn is not None for each in inside)
